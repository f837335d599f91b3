"""Recorded runs of tau2-bench (Barres et al., arXiv 2506.07982), in its own files or in NeMo Gym's."""

from typing import Any

from ....core.jsontext import Json, expect
from ....core.protocols.chat_completions import read_sample
from ....core.records import Sample
from .base import Format, SourceFile
from .turns import objects, peek, with_system, without


class Tau2(Format, frozen=True):
    def recognises(self, record: Json) -> bool:
        run = record.get("result", record)
        return isinstance(run, dict) and "termination_reason" in run and "messages" in run

    def convert(self, record: Json, file: SourceFile) -> Sample:
        run = expect(record.get("result", record), dict, "result")
        request = expect(record.get("responses_create_params") or {}, dict, "responses_create_params")
        prompts = [item.get("content") for item in peek(request.get("input")) if item.get("role") == "system"]
        policy = next(iter(prompts), None) or run.get("policy") or _environment(record).get("policy")

        messages, unseen = [], []
        for message in objects(run.get("messages"), "messages"):
            for turn in objects(message.get("tool_messages") or [message], "tool_messages"):
                if turn.get("requestor") == "user" or (turn.get("role") == "user" and turn.get("tool_calls")):
                    unseen.append(turn)  # the user's own tools, which the agent never sees
                elif turn.get("role") == "tool":
                    messages.append(without(turn, "id") | {"tool_call_id": turn.get("id")})
                else:
                    messages.append(turn)

        fields = without(record, "responses_create_params", "response", "result", "info") | without(
            run, "policy", "info"
        )
        fields |= {
            "messages": with_system(policy, messages),
            "tools": request.get("tools") or record.get("tools"),
        }
        fields["info"] = (
            without(info, "environment_info") if isinstance(info := run.get("info"), dict) else info
        )
        sample = read_sample(fields | ({"user_tool_turns": unseen} if unseen else {}))
        return sample.noting("the user's own tool calls moved to meta") if unseen else sample


def _environment(record: Json) -> Json:
    info: Any = record.get("info")
    environment = info.get("environment_info") if isinstance(info, dict) else None
    return environment if isinstance(environment, dict) else {}
