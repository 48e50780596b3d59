"""Maintain a SQLite table of the unretracted transitions, with a Faust agent.

    FUNNELSTREAM_KAFKA=127.0.0.1:9092 python examples/transitions_agent.py transitions.db
    sqlite3 transitions.db 'SELECT funnel, target, count(*) FROM transitions GROUP BY 1, 2'

A batch can be delivered again after a crash. Each record upserts or deletes the row of its id, which is idempotent.
"""

import sqlite3
import sys

import stream

database = sqlite3.connect(sys.argv[1])
database.execute(
    "CREATE TABLE IF NOT EXISTS transitions (id TEXT PRIMARY KEY, funnel, person, source, target, timestamp)"
)

app = stream.TransitionsApp("transitions-to-sqlite")


@app.agent
async def store_transitions(batches):
    async for transitions in batches:
        with database:
            for transition in transitions:
                if transition.retracted:
                    database.execute("DELETE FROM transitions WHERE id = ?", [transition.id])
                else:
                    row = (
                        transition.id,
                        transition.funnel,
                        transition.user_id or transition.anonymous_id,
                        transition.source,
                        transition.target,
                        transition.timestamp.isoformat(),
                    )
                    database.execute("REPLACE INTO transitions VALUES (?, ?, ?, ?, ?, ?)", row)


if __name__ == "__main__":
    app.main()
