"""Saying what a file is, when it is tool-calling data that holds no whole conversations."""

from ....core.jsontext import Json


def why_unsupported(record: Json) -> str | None:
    if "involved_classes" in record:
        return "BFCL's multi-turn items hold neither tools nor results: use its single-turn categories"
    if "ground_truth" in record and len(record) == 2:
        return "these are BFCL's answers: name the file of questions, in the folder above"
    if "user_scenario" in record:
        return (
            "tau2's tasks hold instructions for a simulated user, and no conversation: use its recorded runs"
        )
    if "[BEGIN OF TASK INSTRUCTION]" in str(record.get("instruction")):
        return "these are Hammer's rendered prompts: use the xLAM records that they were made from"
    if any(
        isinstance(text := record.get(key), str) and "USER:" in text for key in ("example", "chat", "text")
    ):
        return "these are transcripts in one piece of text: write them as turns, or name a reader of your own"
    if record.keys() >= {"role", "content"}:
        return 'its records are single messages: write each conversation as {"messages": [...]}'
    return None
