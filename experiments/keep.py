"""Copies a work directory's results to experiments/results, without local paths.

python experiments/keep.py runs/NAME
"""

import json
import os
import pathlib
import sys

workdir = pathlib.Path(sys.argv[1])
text = (workdir / "results.json").read_text().replace(os.getcwd() + os.sep, "")
results = json.loads(text)
del results["evaluations"], results["data"]["class_names"]
target = pathlib.Path(__file__).with_name("results") / f"{workdir.name}.json"
lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in results.items())
target.write_text("{\n" + ",\n".join(lines) + "\n}\n")
