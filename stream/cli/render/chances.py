"""Terminal rendering of conversion probabilities: the top people, and the properties with extreme lifts."""

from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text

from stream.analytics.scoring import Association, Chances
from stream.cli.output import escape_unprintable, format_seconds
from stream.cli.render.tables import MAX_ROWS, create_table, render_name, render_omitted_counts

_MAX_PEOPLE = 10
_NAME_WIDTH = 36


def render_chances(chances: Chances, export_path: Path | None) -> RenderableType:
    """Return `chances` laid out for a terminal. `export_path` is the file that the people were written to, if any."""
    summary = f"  {chances.pending:,} {chances.count} pending"
    if chances.expected is not None:
        summary += f", of which {chances.expected:,.1f} are expected to convert"
    blocks: list[RenderableType] = [
        Text.assemble((escape_unprintable(chances.funnel), "bold"), (summary, "dim"))
    ]
    if chances.pending:
        table = create_table(["Person", "Step"], ["Waited", "Chance"])
        for row in chances.people.head(_MAX_PEOPLE).rows(named=True):
            table.add_row(
                render_name(row["user_id"] or row["anonymous_id"], _NAME_WIDTH),
                render_name(row["step"], _NAME_WIDTH),
                format_seconds(row["waited_s"]),
                "-" if row["chance"] is None else f"{row['chance']:.1%}",
            )
        blocks.append(table)
    export_note = (
        f"Wrote everyone to {escape_unprintable(str(export_path))}."
        if export_path
        else "--output FILE writes everyone."
    )
    return Group(*blocks, Text(export_note, "dim"), "", *_render_associations(chances.properties))


def _render_associations(associations: tuple[Association, ...]) -> list[RenderableType]:
    if not associations:
        return [Text("No property is clearly associated with converting. Try some with --traits A,B.", "dim")]
    rows, bottom_count = associations, MAX_ROWS // 2
    if len(rows) > MAX_ROWS:
        rows = rows[: MAX_ROWS - bottom_count] + rows[-bottom_count:]
    table = create_table(["Property", "Value"], ["Entered", "Converts", "Lift"])
    for row in rows:
        names = (render_name(name, _NAME_WIDTH) for name in (row.property, row.value))
        table.add_row(*names, f"{row.entered:,}", f"{row.rate:.1%}", f"{row.lift:.2f}x")
    return [table, *render_omitted_counts(values=len(associations) - len(rows))]
