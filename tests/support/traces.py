"""Small traces, in both formats."""

import json


def arrival(ms, tokens, ids, output=4):
    return {"timestamp": ms, "input_length": tokens, "output_length": output, "hash_ids": ids}


def turn(t, tokens, ids, output=4, **times):
    return {"t": t, "in": tokens, "out": output, "hash_ids": ids} | times


def conversation(*turns):
    return {"id": "the same", "block_size": 64, "hash_id_scope": "local", "requests": list(turns)}


def write_trace(folder, records):
    lines = (each if isinstance(each, str) else json.dumps(each) for each in records)
    (path := folder / "trace.jsonl").write_text("\n".join(lines))
    return path
