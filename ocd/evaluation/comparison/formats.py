"""Formats a comparison as text, LaTeX or CSV. Names and config values are users' text."""

import csv
import io
import json
import math
from collections.abc import Sequence
from typing import Any

from ocd.evaluation.comparison.grouping import Group
from ocd.evaluation.comparison.sections import Section, Statistic

Row = list[str]  # a label and one cell for each group, or a heading alone

FORMATS = ("text", "json", "csv", "latex")
MISSING = "-"
FORMULA_PREFIXES = tuple("=+-@＝＋－＠")
LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",  # after a row's end, [ and * would be read as its arguments
        "*": "{*}",
        "±": r"$\pm$",
    }
)


def build_rows(
    groups: Sequence[Group], config_differences: dict[str, list[Any]], sections: Sequence[Section]
) -> list[Row]:
    """Returns the table, with one column for each group."""
    rows = [
        ["", *(group.name for group in groups)],
        ["seeds", *(", ".join(map(str, group.seeds)) for group in groups)],
        ["step", *(str(group.step) for group in groups)],
    ]
    for section in sections:
        rows.append([section.description])
        for key, cells in section.metrics.items():
            rows.append([key, *map(_format_statistic, cells, groups)])
    if config_differences:
        rows.append(["Config keys that differ"])
        rows += [[key, *map(_format_value, values)] for key, values in config_differences.items()]
    return [list(map(_escape_unprintable, row)) for row in rows]


def format_text(rows: list[Row], notes: Sequence[str]) -> str:
    columns = zip(*(row for row in rows if len(row) > 1), strict=True)
    label_width, *widths = (max(map(len, column)) + 3 for column in columns)
    lines = [
        label.ljust(label_width) + "".join(map(str.rjust, cells, widths)) if cells else f"\n{label}"
        for label, *cells in rows
    ]
    return "\n".join([*lines, *([""] if notes else []), *map(_escape_unprintable, notes)])


def format_latex(rows: list[Row], notes: Sequence[str]) -> str:
    """Returns a `tabular` for the booktabs package."""
    column_count = len(rows[0])

    def format_paragraph(text: str) -> str:
        text = _escape_unprintable(text).translate(LATEX_ESCAPES).replace("--", "-{}-")
        return rf"\multicolumn{{{column_count}}}{{p{{0.9\linewidth}}}}{{\footnotesize {text}}} \\"

    lines = [rf"\begin{{tabular}}{{l{'r' * (column_count - 1)}}}", r"\toprule"]
    for row in rows:
        if len(row) == 1:
            lines += [r"\midrule", format_paragraph(row[0])]
        else:
            lines.append(" & ".join(cell.translate(LATEX_ESCAPES) for cell in row) + r" \\")
    return "\n".join([*lines, r"\bottomrule", *map(format_paragraph, notes), r"\end{tabular}"])


def format_csv(groups: list[dict[str, Any]]) -> str:
    """Returns one row for each metric of each group in `Comparison.to_dict`, unrounded."""
    header = ["group", "runs", "step", "source", "conditions", "metric", "mean", "sample_std", "n"]
    rows = [[*header, *(f"config.{key}" for key in groups[0]["config"])]]
    for group in groups:
        for result in group["results"]:
            for key, cell in result["metrics"].items():
                row = [group["name"], ", ".join(cell["values"]), group["step"], result["source"]]
                row += [result["conditions"], key, cell["mean"], cell["std"], len(cell["values"])]
                rows.append([*row, *group["config"].values()])
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_format_csv_cell, row) for row in rows)
    return text.getvalue().removesuffix("\n")


def _format_csv_cell(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    text = _escape_unprintable(value if isinstance(value, str) else json.dumps(value))
    # In many locales a spreadsheet splits cells at semicolons.
    parts = (
        f"'{part}" if part.lstrip(' "').startswith(FORMULA_PREFIXES) else part
        for part in text.split(";")
    )
    return ";".join(parts)


def _format_statistic(statistic: Statistic | None, group: Group) -> str:
    if statistic is None:
        return MISSING
    # Three significant digits of the mean, and at least one decimal.
    decimals = max(1, 2 - math.floor(math.log10(abs(statistic.mean) or 1)))
    text = f"{statistic.mean:.{decimals}f}"
    if statistic.std is not None:
        is_below_precision = 0 < statistic.std < 0.5 * 10**-decimals
        text += f" ± {statistic.std:{'.1g' if is_below_precision else f'.{decimals}f'}}"
    run_count = len(statistic.values)
    return text if run_count == len(group.runs) else f"{text} (n={run_count})"


def _format_value(value: Any) -> str:
    if value is None:
        return MISSING
    return value if value and isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _escape_unprintable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
