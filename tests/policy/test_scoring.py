"""The action readout against a plain pass for each candidate."""

import functools
import json
import random

import pytest
import torch
import transformers
from torch.nn.attention.flex_attention import create_block_mask
from transformers import AttentionInterface, AutoModelForCausalLM, Gemma4TextConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import tiny
from cipr.core import NOTATIONS, Pair
from cipr.policy import attention, logits, packing
from cipr.policy.forward import agrees_with_rows, cached_pass, fused_pass, packed_pass, rows_pass
from cipr.policy.packing import Packing, PrefixTree
from cipr.policy.scoring import PackedBatch, ScoreRequest
from cipr.trainer import Policy, action_distribution
from cipr.transforms import Canonicalize, ShuffleTools
from helpers import TIMER, WEATHER, assistant, call, context, pair_of, sample, text, tool, user

PARALLEL = sample(
    messages=[
        user("Rain in Oslo? And count 5 minutes."),
        assistant(call("get_weather", city="Oslo"), call("set_timer", minutes=5), content="On it."),
    ]
)
MULTI_TURN = sample(
    messages=[
        user("Rain in Oslo?"),
        assistant(call("get_weather", city="Oslo"), reasoning_content="The weather tool fits."),
        {"role": "tool", "content": "Wet."},
        assistant(content="Yes.", reasoning_content="It said wet."),
        user("Sing."),
        assistant(),
    ]
)


def plain_probability(model, tokenizer, prompt, lead, body, closing):
    """P(`body`, and then any token that begins with `closing` | the prompt and `lead`)."""
    given = tokenizer.encode(prompt) + tokenizer.encode(lead)
    tokens = tokenizer.encode(prompt) + tokenizer.encode(lead + body)
    assert tokens[: len(given)] == given
    probabilities = model(torch.tensor([tokens])).logits[0].softmax(-1)
    ordinary = set(range(len(tokenizer))) - set(tokenizer.added_tokens_decoder)
    closers = [token for token in ordinary if tokenizer.decode([token]).startswith(closing)]
    steps = [probabilities[place - 1, tokens[place]] for place in range(len(given), len(tokens))]
    return torch.stack(steps).double().prod() * probabilities[-1, closers].double().sum()


@pytest.mark.parametrize("digits", ["split", "whole"])
@pytest.mark.parametrize(
    ("architecture", "expected_pass"),
    [("llama", packed_pass), ("qwen2", packed_pass), ("qwen3.5", packed_pass), ("sliding", cached_pass)],
)
def test_values_and_gradients_equal_a_plain_pass_for_each_candidate(architecture, expected_pass, digits):
    model, tokenizer = tiny.model(architecture), tiny.tokenizer(digits)
    assert tokenizer.tokenize("_07")[1:] == (["0", "7"] if digits == "split" else ["07"])
    policy, side = Policy(model, tokenizer, "hermes"), pair_of(PARALLEL).perturbed
    chosen, choose = [], policy.choose_pass
    policy.choose_pass = lambda tree: chosen.append(choose(tree)) or chosen[-1]

    actions = action_distribution(policy, side)

    plain = functools.partial(
        plain_probability, model, tokenizer, policy.prompt(side.messages[:1], side.tools)
    )
    first = json.dumps({"name": side.messages[1].calls[0].name, "arguments": {"arg_01": "Oslo"}})
    leads = [
        'On it.\n<tool_call>\n{"name": "',
        f'On it.\n<tool_call>\n{first}\n</tool_call>\n<tool_call>\n{{"name": "',
    ]
    names = [t.name for t in side.tools]
    expected = torch.stack(
        [plain("On it.\n", "<tool_call", ">"), *(plain(x, n, '"') for n in names for x in leads)]
    ).log()
    read = torch.cat([actions.gate[:1], *(actions.offered[name] for name in names)])
    assert chosen == [expected_pass]
    torch.testing.assert_close(read.double(), expected, rtol=0, atol=1e-4)
    weights = torch.linspace(-1, 2, len(read)).softmax(0)
    expected_gradient = tiny.gradient(model, (weights * expected).sum())
    assert expected_gradient.abs().max() > 0.1
    torch.testing.assert_close(
        tiny.gradient(model, (weights * read).sum()), expected_gradient, rtol=0, atol=1e-4
    )


@pytest.mark.parametrize(
    ("architecture", "run"),
    [
        ("llama", packed_pass),
        ("llama", rows_pass),
        ("llama", functools.partial(cached_pass, short=2)),
        ("qwen3.5", packed_pass),
        ("qwen3.5", cached_pass),
        ("qwen3.5", functools.partial(cached_pass, short=2)),
        ("sliding", functools.partial(cached_pass, short=2)),
    ],
)
def test_turns_read_together_score_as_they_do_alone(architecture, run):
    """Qwen3's template drops past reasoning, so the turns really branch."""
    model = tiny.model(architecture)
    policy = Policy(model, tiny.tokenizer(template=tiny.real_template("qwen3")), thinking=True)
    policy.choose_pass = lambda tree: run
    turns = policy.encoder.encode(MULTI_TURN, decisions=True)

    ((*spoken, silent),) = policy.score([ScoreRequest(MULTI_TURN, turns)])

    expected = []
    for turn in turns[:2]:
        log_probs = model(torch.tensor([turn.prompt + turn.completion])).logits[0].log_softmax(-1)
        expected.append(
            log_probs[len(turn.prompt) - 1 : -1].gather(1, torch.tensor(turn.completion)[:, None])
        )
    read, expected = torch.cat([reading.log_probs for reading in spoken]), torch.cat(expected)[:, 0]
    torch.testing.assert_close(read, expected, rtol=0, atol=1e-4)
    torch.testing.assert_close(
        tiny.gradient(model, read.mean()), tiny.gradient(model, expected.mean()), rtol=0, atol=1e-4
    )
    assert silent.log_probs.tolist() == silent.actions.gate[1:].tolist()


def forest(trunk=0):
    rng, tree = random.Random(0), PrefixTree()
    for _ in range(3):
        tree.start_another()
        for _ in range(12):
            tree.add([10] * rng.choice([trunk // 2, trunk]) + rng.choices([10, 11, 12], k=rng.randint(1, 9)))
    return tree, sorted(rng.sample(range(len(tree)), 60))


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5"])
def test_packing_many_trees_in_small_blocks_equals_plain_rows(monkeypatch, architecture):
    monkeypatch.setattr(packing, "_BLOCK_TOKENS", 5)
    monkeypatch.setattr(packing, "SHORT_BRANCH", 4)
    (tree, wanted), model = forest(), Policy(tiny.model(architecture), tiny.tokenizer()).model
    packed, plain = (run(model, tree, wanted) for run in (packed_pass, rows_pass))
    torch.testing.assert_close(packed, plain, rtol=0, atol=1e-4)
    gradients = (tiny.gradient(model, each.square().mean()) for each in (packed, plain))
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-4)


def test_the_block_mask_is_the_one_that_torch_makes_from_each_tokens_ancestors():
    tree, _ = forest(trunk=400)
    row = Packing(tree, torch.device("cpu"))
    sees = torch.eye(len(tree), dtype=torch.bool)
    for node, parent in enumerate(tree.parents):
        sees[node] |= sees[parent] & (parent >= 0)
    sees, places, ours = sees[row.nodes][:, row.nodes], torch.arange(len(tree)), row.block_mask
    theirs = create_block_mask(
        lambda b, h, query, key: sees[query, key], None, None, len(tree), len(tree), "cpu"
    )
    assert torch.equal(ours.mask_mod(0, 0, places[:, None], places), sees) and ours.full_kv_num_blocks.any()
    torch.testing.assert_close(ours.as_tuple()[:-1], theirs.as_tuple()[:-1])


@pytest.mark.parametrize("leaks", [False, True])
def test_the_trial_of_flex_attention_passes_an_exact_kernel_and_no_other(monkeypatch, leaks):
    def kernel(query, key, value, block_mask, **options):
        places = torch.arange(query.shape[2])
        mask = places <= places[:, None] if leaks else block_mask.mask_mod(0, 0, places[:, None], places)
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, **options)

    monkeypatch.setattr(attention, "_compiled", lambda: kernel)
    assert (attention.fusing_error(torch.device("cpu"), 2, 1, 16, 1) > 0.03) == leaks


@pytest.mark.slow
@torch.no_grad()
def test_flex_attention_equals_plain_rows():
    """A CPU has only its forward pass, and needs a C++ compiler."""
    (tree, wanted), model = forest(trunk=400), tiny.model(attn_implementation="cipr_tree")
    torch.testing.assert_close(
        *(run(model, tree, wanted) for run in (fused_pass, rows_pass)), rtol=0, atol=1e-4
    )


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cuda_takes_flex_attention(dtype):
    policy = Policy(tiny.model().to("cuda", dtype), tiny.tokenizer(), bf16=True)
    assert policy.choose_pass(forest(trunk=400)[0]) is fused_pass


@pytest.mark.parametrize(
    ("kind", "options", "is_chunked"),
    [
        ("Llama", {"tie_word_embeddings": True}, True),
        ("Granite", {"logits_scaling": 4}, True),
        ("Gemma2", {"final_logit_softcapping": 0.5, "attn_logit_softcapping": None}, True),
        ("Llama", {"logit_scale": 3}, False),  # which this model does not read
    ],
)
def test_the_output_layer_in_chunks_gives_the_same_scores_and_gradients(
    monkeypatch, kind, options, is_chunked
):
    config = getattr(transformers, f"{kind}Config")(vocab_size=900, **tiny.SIZES, **options)
    policy = Policy(model := AutoModelForCausalLM.from_config(config).eval(), tiny.tokenizer())
    batch, rows = PackedBatch([ScoreRequest(PARALLEL, policy.encoder.encode(PARALLEL, decisions=True))]), []
    model.lm_head.register_forward_hook(lambda _, __, made: rows.append(made.numel() // 900))

    def read():
        rows.clear()
        ((scores,),) = batch.score(policy.logits(batch), 0.7, entropies=True)
        values = torch.cat([scores.log_probs, scores.entropy, scores.actions.gate, *scores.actions.tools])
        return values, tiny.gradient(model, values.mean())

    whole = read()
    monkeypatch.setattr(logits, "_CHUNK_LOGITS", 7 * 900)
    torch.testing.assert_close(read(), whole, rtol=0, atol=1e-4)
    assert max(rows) == (7 if is_chunked else len(batch.wanted))


def test_the_probe_catches_a_packing_that_is_silently_ignored():
    assert not agrees_with_rows(tiny.model("qwen3.5", attn_implementation="cipr_tree"), packed_pass)
    assert not agrees_with_rows(tiny.model("qwen2", attn_implementation="sdpa"), packed_pass)
    assert agrees_with_rows(tiny.model("qwen2", attn_implementation="cipr_tree"), packed_pass)


def test_a_model_that_fails_both_probes_runs_as_rows():
    model = tiny.model()
    model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": None, "packing": None, "cache": None}),
        with_kwargs=True,
    )
    policy, honest = Policy(model, tiny.tokenizer()), Policy(tiny.model(), tiny.tokenizer())
    assert str(policy.choose_pass) == "a row for each branch"
    torch.testing.assert_close(
        action_distribution(policy, PARALLEL).tools, action_distribution(honest, PARALLEL).tools
    )


ODD_NAMES = ["get", "get_weather", "get_weather_2", "Lap (v2)", 'say "hi"']


@pytest.mark.parametrize("notation", NOTATIONS)
@pytest.mark.parametrize("kind", ["split", "merging", "metaspace"])
def test_the_distribution_sums_to_one(kind, notation):
    """On a model that has learned to pick any of the names, or none, so that every entry has real mass."""
    tools = [{"name": name} for name in ODD_NAMES]
    turns = [*(assistant(call(name)) for name in ODD_NAMES), assistant(content="No.")]
    samples = [sample(tools=tools, messages=[user("Go."), turn]) for turn in turns]
    policy = Policy(tiny.model(num_hidden_layers=1), tiny.tokenizer(kind), notation)
    tiny.fit(policy, samples, until=0.02)

    for side in (samples[0], samples[-1]):
        probabilities = action_distribution(policy, side).probabilities()
        assert len(probabilities) == len(tools) + 2
        assert probabilities.min() > 1e-3
        assert probabilities.sum().item() == pytest.approx(1, abs=1e-5)


def test_with_no_tools_only_the_gate_is_left():
    actions = action_distribution(Policy(tiny.model(), tiny.tokenizer()), sample(tools=[]))
    torch.testing.assert_close(actions.probabilities(), actions.gate.exp())


SHORT = sample(tools=[tool("get_weather", "Sky.", city=text("City.")), tool("get", "Any.")])


@pytest.mark.parametrize(
    ("notation", "template", "kind"),
    [
        *((notation, None, kind) for notation in NOTATIONS for kind in ("whole", "merging")),
        ("hermes", None, "metaspace"),
        ("pythonic", None, "metaspace"),
        *(("auto", template, "merging") for template in ("qwen2_5", "qwen3_5_think", "llama3_2")),
    ],
)
def test_after_overfitting_the_reference_tool_is_chosen_and_generated(notation, template, kind):
    tokenizer = tiny.tokenizer(kind, tiny.real_template(template) if template else tiny.CHATML)
    policy = Policy(tiny.model(num_hidden_layers=1), tokenizer, notation)
    side = pair_of(SHORT).perturbed if kind == "whole" else SHORT
    (turn,) = policy.encoder.encode(side, decisions=False)
    tiny.fit(policy, [side], until=0.92)

    assert action_distribution(policy, side).probabilities()[0] > 0.9
    generated = policy.model.generate(torch.tensor([turn.prompt]), max_new_tokens=len(turn.completion))
    (made,) = policy.parse(tokenizer.decode(generated[0, len(turn.prompt) :]), side.tools).calls
    assert (made.name, made.arguments) == (turn.message.calls[0].name, turn.message.calls[0].arguments)


def test_folding_follows_the_alignment():
    policy, pair = Policy(tiny.model(), tiny.tokenizer()), Pair.from_row(pair_of(PARALLEL, seed=3).to_row())
    actions = action_distribution(policy, pair.perturbed)
    entries = pair.alignment()
    for entry in (entry for entry in entries if entry["role"] == "same"):
        assert torch.equal(actions.tools[:, entry["canonical_index"]], actions.offered[entry["perturbed"]])
    twins = sum(actions.offered[entry["perturbed"]].exp() for entry in entries if entry["role"] == "twin")
    torch.testing.assert_close(actions.twin_mass, twins.mean(), rtol=1e-5, atol=0)


def test_a_shared_name_is_counted_once_and_for_the_same_tool_on_both_sides():
    canonical = Canonicalize(same_name="share").apply(sample(tools=[WEATHER, TIMER, WEATHER]))
    policy = Policy(tiny.model(), tiny.tokenizer())
    for seed in range(4):
        tools = action_distribution(policy, ShuffleTools().apply(canonical, context(seed))).tools.exp()[0]
        assert (tools > 0).tolist() == [True, True, False, True]


def test_a_request_with_no_reference_is_read_at_the_next_turn():
    policy = Policy(tiny.model(), tiny.tokenizer())
    request = sample().replace(messages=sample().messages[:1])
    torch.testing.assert_close(
        action_distribution(policy, request).tools, action_distribution(policy, sample()).tools
    )


def test_a_real_model_reads_its_calls_in_one_pass():
    policy = Policy.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert (policy.renderer.syntax.name, policy.renderer.native) == ("hermes", False)
    assert str(policy.choose_pass).startswith("one packed pass")
    side = pair_of(sample()).perturbed
    with torch.no_grad():
        together = action_distribution(policy, side)
        policy.choose_pass = lambda tree: rows_pass
        apart = action_distribution(policy, side)
    torch.testing.assert_close((together.gate, together.tools), (apart.gate, apart.tools), rtol=0, atol=1e-4)


@pytest.mark.parametrize("template", ["qwen3_5_think", "nemotron_3_nano"])
def test_the_gate_is_read_where_a_call_and_a_reply_part(template):
    """Nemotron's calls begin with a line break, and its replies do not."""
    sides = [
        sample(tools=[{"name": "f"}], messages=[user("Go."), turn])
        for turn in (assistant(call("f")), assistant(content="No."))
    ]
    policy = Policy(tiny.model(num_hidden_layers=1), tiny.tokenizer(template=tiny.real_template(template)))
    tiny.fit(policy, sides, until=0.4)
    for side in sides:
        assert 0.4 < action_distribution(policy, side).gate[0].exp() < 0.6


def test_gradient_checkpointing_changes_nothing():
    policy = Policy(tiny.model("qwen3.5"), tiny.tokenizer())
    before = action_distribution(policy, PARALLEL).tools
    policy.model.activation_checkpointing_enable()
    policy.model.train()
    torch.testing.assert_close(action_distribution(policy, PARALLEL).tools, before, rtol=0, atol=1e-4)


def test_only_the_policys_own_model_gets_the_tree_attention_and_it_still_masks_padding():
    plain, policy = tiny.model(), Policy(tiny.model(), tiny.tokenizer())
    assert AttentionInterface()["sdpa"] is sdpa_attention_forward
    assert [model.config._attn_implementation for model in (plain, policy.model)] == ["sdpa", "cipr_tree"]
    padded = {"input_ids": torch.tensor([[7, 8, 9, 10]]), "attention_mask": torch.tensor([[0, 0, 1, 1]])}
    assert torch.equal(policy.model(**padded).logits, plain(**padded).logits)

    packed = action_distribution(policy, PARALLEL).tools
    policy.model.set_attn_implementation("eager")
    torch.testing.assert_close(action_distribution(policy, PARALLEL).tools, packed, rtol=0, atol=1e-4)


def test_a_model_that_goes_by_the_name_of_its_attention_keeps_sdpa():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    layers = {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    inputs = {"vocab_size": 900, "vocab_size_per_layer_input": 900, "hidden_size_per_layer_input": 8}
    model = AutoModelForCausalLM.from_config(
        Gemma4TextConfig(**sizes, **layers, **inputs, head_dim=16)
    ).eval()
    own_pass = functools.partial(model, torch.arange(30, 50)[None], logits_to_keep=7)
    before = own_pass().logits
    Policy(model, tiny.tokenizer())
    assert torch.equal(own_pass().logits, before)
