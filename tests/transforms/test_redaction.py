import json
import re
import subprocess
import sys
import time

import pytest
from faker import Faker
from hypothesis import given
from hypothesis import strategies as st

from cipr.core import Pair
from cipr.core.jsontext import dumps
from cipr.core.records import Answers, Call
from cipr.pipeline import build
from cipr.transforms import Redact
from cipr.transforms.sensitive import Unescaped
from helpers import all_rows, assistant, build_records, call, context, record, sample, text, tool, user

# Made up here, and put together so that no scanner takes this file for a leak.
RANDOM = "Zq7Lm2Xw9Rb4Tn6Vc1Kd8Hs3Jf5Gy0PaBe12"
EMAIL, PHONE, CARD, KEY = "ada.byron@corp.io", "(415) 867-5309", "4539 1488 0343 6467", f"sk-{RANDOM}"
PEM = f"{RANDOM}\n{RANDOM}=="


def found(text):
    return [(each.kind, each.value) for each in Unescaped(text).find()]


def redacted(*contents, **fields):
    return Redact().apply(sample(messages=list(map(user, contents)), **fields), context())


@pytest.mark.parametrize(
    ("kind", "value", "around"),
    [
        *(("email", EMAIL, around) for around in ("{}.", "<{}>", "'{}'", "邮箱是{}请", "...{}", r"a\\n{}")),
        *(("email", value, "to {}") for value in ("o'neil+x@mail.corp.co.uk", "josé@españa.es", "A@B.COM")),
        ("email", "a@notexample.com", "{}"),
        *(("email", EMAIL, around) for around in ("https://corp.io?to={}", "https://corp.io#{}")),
        *(("phone", v, "on {}.") for v in (PHONE, "1-415-867-5309", "415.867.5309", "+14158675309")),
        *(("phone", v, "on {}, or") for v in ("+44 20 7183 8750", "+33 6 12 34 56 78", "+49 (0)30 901820")),
        *(("phone", "02071838750", a) for a in ("My phone number is {}", '"homePhone": ["{}"]', "Tel: {}")),
        *(("phone", v, "on {}x12.") for v in (PHONE, "0121 496 0219", "(03824) 219489", "05 62 04 87 64")),
        *(("card", v, "pay {}.") for v in (CARD, "4539148803436467", "3782-822463-10005")),
        *(
            ("phone", v, "see {} too")
            for v in ("415 867 5309", "090-1234-5678", "(11) 96123-4567", "030/9018200")
        ),
        *(
            ("phone", v, "see {} too")
            for v in ("0033 6 12 34 56 78", "+1\xa0415\u2011867\u20115309", "+45 32123456")
        ),
        *(
            ("phone", "4158675309", a)
            for a in ("Text me at {}!", "my number is {}", "电话是{}。", '"tel": {}.0,')
        ),
        *(("phone", "867-5309", a) for a in ("Call {} today", "Tel.{}", "Telefonnummer:\n{}")),
        *(("phone", v, "call {} 12 times") for v in ("415 867 5309", "+33 6 12 34 56 78", "415-867-5309")),
        ("phone", "415-867-5309", "2024-05-17 ({}) 3pm"),
        *(("card", v, "pay {}.") for v in ("4222222222222", "6759 6498 2643 8453", "180012345678905")),
        *(("card", CARD, around) for around in ("{} 12/27 123", "card {} 121", "1 {}")),
        ("card", "7812-3451-5678-1234", '"cardNumber": "{}"'),
        *(("key", prefix + RANDOM, "use {}.") for prefix in ("sk-proj-", "hf_", "ghp_", "sk_live_", "xoxb-")),
        ("key", "AKIA" + RANDOM[:16].upper(), "{}"),
        ("key", f"eyJ{RANDOM}.eyJ{RANDOM}.{RANDOM}", "{}"),
        *(
            ("key", RANDOM, a)
            for a in ("Bearer {}", "?api_key={}&", r"\"authToken\": \"{}\"", "secret is {}.")
        ),
        ("key", "hunter", "postgres://app:{}@db.corp.io/main"),
        ("key", PEM, "-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----"),
    ],
)
def test_a_value_is_found_and_its_stand_in_is_not(kind, value, around):
    assert found(around.format(value)) == [(kind, value)]
    changed = redacted(around.format(value)).messages[0].content
    before, after = around.split("{}")
    assert changed.startswith(before) and changed.endswith(after)
    assert value not in changed and not found(changed)


@pytest.mark.parametrize(
    "harmless",
    [
        "jo@example.com jo@mail.example.org jo@corp.test git@github.com:a/b logo@2x.png react@18.2.0",
        "abfs://box@account.core.windows.net postgres://user:password@db.corp.io ftp://u:${PASS}@corp.io",
        "2024-05-17T10:20:30+0100 1715941230 1715941230123 192.168.100.1000 +37.774929123 978-3-16-148410-0",
        "0.4539148803436467 4539148803436468 id_4539148803436467 550e8400-e29b-4123-4567-446655440000",
        '"Headphones": "6992792935", 212-555-0147, 100 200 3000, 1234 0151 1283 0367',
        '"call_duration": 12345678, "text": "12345678", "mobile": 0.12345678, "phone_id": 4158675309',
        "Call about order 4158675309. Call on 17.05.2024, from 10.20.30.40",
        "255.255.255.0, ISBN 0306406152, 02134-1234",
        "EAN 4222222222222, 250 000 000 euros, 10 20 30 40 50, 1999-2024, 0.25 0.75 0.125",
        f"api_key=YOUR_API_KEY_GOES_HERE next_page_token: {RANDOM} task-{RANDOM} commit {RANDOM}",
        "sk-learn-compatible-estimators token: internationalization, secret: 1.2345678901234567e-05",
    ],
)
def test_look_alikes_stay(harmless):
    assert found(harmless) == []


def test_one_value_has_one_stand_in_everywhere():
    values = {"to": EMAIL, "phone": PHONE, "card": CARD, "key": KEY}
    said = " ; ".join(values.values())
    messages = [
        user(said),
        assistant(call("send", **values), reasoning_content=said),
        {"role": "tool", "content": json.dumps({"sent": values, EMAIL: "\n" + said})},
        assistant(content=said),
    ]
    answers = Answers("calls", ((Call("send", {k: [v] for k, v in values.items()}, target=0),),))
    tools = [tool("send", said, **{name: text("It.") | {"enum": [value]} for name, value in values.items()})]
    source = sample(messages=messages, tools=tools, owner={"of": [said]}).replace(answers=answers)
    before = repr(source)
    changed = Redact().apply(source, context())

    stand_ins = changed.messages[1].calls[0].arguments
    assert re.fullmatch(r"\w+@example\.(com|org|net)", stand_ins["to"])
    assert re.fullmatch(r"\(415\) 555-01\d\d", stand_ins["phone"])
    assert re.fullmatch(r"4500 0000 \d{4} \d{4}", stand_ins["card"])
    digits = [int(digit) for digit in stand_ins["card"] if digit != " "]
    assert (sum(digits[1::2]) + sum(2 * d - 9 * (d > 4) for d in digits[::2])) % 10 == 0
    assert stand_ins["key"].startswith("sk-EXAMPLE") and len(stand_ins["key"]) == len(KEY)
    expected = before
    for name, value in values.items():
        expected = expected.replace(value, stand_ins[name])
    assert repr(changed.replace(notes=source.notes)) == expected
    assert repr(source) == before
    assert len(changed.notes - source.notes) == 4
    assert Redact().apply(changed, context(1)) == changed


def test_a_value_is_followed_into_other_spellings():
    arguments = {"a": 4158675309, "b": "+1 415 867 5309", "c": 4539148803436467, "d": f"/v1/{RANDOM}/x"}
    arguments |= {"e": EMAIL.upper(), "f": "?to=ada.byron%40corp.io", "g": 8675309, "h": 4158675309.0}
    messages = [user(f"{PHONE};{CARD};{EMAIL};token={RANDOM}"), assistant(call("f", **arguments))]
    changed = Redact().apply(sample(messages=messages), context())
    phone, card, email, key = changed.messages[0].content.replace("token=", "").split(";")
    assert changed.messages[1].calls[0].arguments == {
        "a": int(re.sub(r"\D", "", phone)),
        "b": f"+1 415 555 {phone[-4:]}",
        "c": int(card.replace(" ", "")),
        "d": f"/v1/{key}/x",
        "e": email,
        "f": f"?to={email}",
        "g": 8675309,
        "h": float(re.sub(r"\D", "", phone)),
    }


def test_a_short_number_and_a_list_of_numbers_are_followed_too():
    said = "Phones: 32 12 34 56, 2125839041 or 3125839042"
    messages = [user(said), assistant(call("f", a="+4532123456", b=[2125839041, 3125839042]))]
    request, turn = Redact().apply(sample(messages=messages), context()).messages
    short, *rest = re.split(", | or ", request.content.removeprefix("Phones: "))
    assert turn.calls[0].arguments == {"a": "+45" + short.replace(" ", ""), "b": list(map(int, rest))}
    assert all("55501" in number.replace(" ", "") for number in (short, *rest))


@pytest.mark.parametrize("locale", ["en_CA", "de_AT", "hu_HU", "ja_JP", "nl_NL", "pl_PL", "pt_BR", "uk_UA"])
def test_generated_numbers_go_and_leave_nothing_to_find(locale):
    fake = Faker(locale)
    fake.seed_instance(5)
    for _ in range(40):
        phone, card = fake.phone_number(), fake.credit_card_number()
        changed = redacted(f"Ring me on {phone}, and pay with card {card}.").messages[0].content
        assert phone not in changed and card not in changed and not found(changed)


@given(st.text("0123456789" * 3 + " +()-./x", max_size=60), st.sampled_from(["", "tel ", "call ", "card "]))
def test_any_run_of_digits_keeps_its_layout(run, label):
    changed = redacted(label + run).messages[0].content
    assert re.sub(r"\d", "0", changed) == re.sub(r"\d", "0", label + run)


def test_an_encoded_password_goes_whole():
    content = redacted("pg://app:a%40b%2Fc@db.corp.io").messages[0].content
    assert re.fullmatch(r"pg://app:EXAMPLE\w+@db\.corp\.io", content)


def test_a_password_of_digits_goes_where_it_is_a_number_too():
    messages = [user("pg://app:918273@db"), assistant(call("get_weather", city=918273))]
    request, turn = Redact().apply(sample(messages=messages), context()).messages
    assert request.content == f"pg://app:{turn.calls[0].arguments['city']}@db" != messages[0]["content"]


def test_a_password_that_is_a_word_changes_only_in_its_url():
    content = redacted("Start postgres at pg://app:postgres@db").messages[0].content
    assert re.fullmatch(r"Start postgres at pg://app:EXAMPLE\w+@db", content)


@given(st.text(" \n\t\\\"'/é\u2028\x08{:,", max_size=6), st.booleans(), st.integers(1, 3))
def test_json_stays_valid_at_any_depth(noise, ascii_only, depth):
    noise = noise.replace("é", "é ")
    value = {"to": f"{noise} josé@corp.io{noise}", "card": 4539148803436467, "n": 0.3, "k": f"{noise}\n{KEY}"}
    written = value
    for _ in range(depth):
        written = json.dumps(written, ensure_ascii=ascii_only)
    email, key, back = (message.content for message in redacted("josé@corp.io", KEY, written).messages)
    for _ in range(depth):
        back = json.loads(back)
    assert str(back.pop("card")).startswith("45000000")
    assert back == {"to": f"{noise} {email}{noise}", "n": 0.3, "k": f"{noise}\n{key}"}


def test_different_values_stay_different():
    values = [f"415-867-{n:04d}" for n in range(300)] + [f"a{n}@corp.io" for n in range(300)]
    values += [f"415-555-01{n:02d}" for n in range(50)]
    changed = redacted(" ".join(values)).messages[0].content.split()
    assert len(set(changed)) == len(values) and set(changed) & set(values) == set(values[600:])


def test_merged_keys_are_counted():
    changed = redacted("Hi", seen={EMAIL: 1, EMAIL.upper(): 2})
    assert len(changed.meta["seen"]) == 1 and any("merged" in note for note in changed.notes)


@pytest.mark.parametrize(
    "unit",
    ["a", "1", "1 ", "a@", "a.", "@a-", "\\", "\\n", "sk-", "eyJ-", "token ", "://a:", "+1", "phone 1", "."],
)
def test_the_time_is_linear(unit):
    """A quadratic search would take minutes."""
    start = time.process_time()
    changed = redacted(f"{PHONE} {CARD} {KEY} {EMAIL} PRIVATE KEY----- ", unit * (100_000 // len(unit)))
    assert time.process_time() - start < 5 and EMAIL not in changed.messages[0].content


@pytest.mark.parametrize("unit", ["1-1 ", "1234 ", "(1", "415 867 5309 ", "1234567, "])
def test_a_long_run_of_numbers_takes_linear_time(unit):
    start = time.process_time()
    found(unit * 8000)
    assert time.process_time() - start < 5


def test_a_build_counts_it_and_repeats_it(tmp_path):
    records = [record(f"Mail {EMAIL}, or ring {PHONE}."), record(f"Mail {EMAIL}!"), record()]
    built = [
        build_records(tmp_path / name, records, prepare=[{"redact": {"kinds": ["email"]}}]) for name in "ab"
    ]
    assert built[0].hash == built[1].hash
    assert built[0].info.counts.notes == {"a stand-in for each e-mail address": 2}
    rows = all_rows(built[0])
    assert EMAIL not in dumps(rows) and PHONE in rows[0]["messages"] and not rows[2]["skipped"]
    pair = Pair.from_row(rows[0])
    assert pair.canonical.messages[0] == pair.perturbed.messages[0]


def test_real_data_keeps_its_counts_and_nothing_is_left_to_find(corpus, tmp_path):
    source = {"sources": [str(corpus / "bfcl/BFCL_v4_live_simple.json")], "perturbations": {"plain": []}}
    plain, clean = (build(source | {"prepare": p}, tmp_path / str(len(p))) for p in ([], ["redact"]))
    assert found(dumps(all_rows(plain, "plain"))) and not found(dumps(all_rows(clean, "plain")))
    assert plain.info.counts.notes.items() < clean.info.counts.notes.items()


def test_libraries_are_imported_only_when_needed():
    code = "import sys, cipr.transforms; assert not {'faker', 'phonenumbers'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
