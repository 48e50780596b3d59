"""Compute the funnel by device from a file in ClickHouse, and print the step counts as JSON.

    python clickhouse_funnel.py FILE

The query reads only the four required columns, with explicit types, and filters to the funnel's events.
"""

import json
import sys
from pathlib import Path

import chdb

STEPS = ("session", "lead", "opportunity", "complete")
WINDOW_MS = 30 * 86_400_000
FORMATS = {".csv": "CSVWithNames", ".jsonl": "JSONEachRow", ".parquet": "Parquet"}
COLUMNS = "timestamp DateTime64(3, \\'UTC\\'), user_id String, state String, device String"


def build_query(path):
    step_conditions = ", ".join(f"state = '{step}'" for step in STEPS)
    step_counts = ", ".join(f"countIf(depth > {i})" for i in range(len(STEPS)))
    return f"""
        SELECT entry_device, {step_counts}
        FROM (
            SELECT
                argMinIf(device, timestamp, state = '{STEPS[0]}') AS entry_device,
                windowFunnel({WINDOW_MS})(toUInt64(toUnixTimestamp64Milli(timestamp)), {step_conditions}) AS depth
            FROM file('{path}', {FORMATS[path.suffix]}, '{COLUMNS}')
            WHERE state IN {STEPS}
            GROUP BY user_id
        )
        WHERE depth > 0
        GROUP BY entry_device
        SETTINGS date_time_input_format = 'best_effort', output_format_json_quote_64bit_integers = 0
    """


if __name__ == "__main__":
    lines = chdb.query(build_query(Path(sys.argv[1]).resolve()), "JSONCompactEachRow").data().splitlines()
    print(json.dumps({device: step_counts for device, *step_counts in map(json.loads, lines)}))
