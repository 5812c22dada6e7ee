"""Prints, as JSON, what the schema in its first argument finds wrong with each further file."""

import json
import sys
from pathlib import Path

from jsonschema import Draft202012Validator

schema, *reports = (json.loads(Path(path).read_text()) for path in sys.argv[1:])
Draft202012Validator.check_schema(schema)
validator = Draft202012Validator(schema)
print(json.dumps([[error.message for error in validator.iter_errors(report)] for report in reports]))
