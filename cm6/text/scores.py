"""The report of `cm6 eval --documents`, as text and as a page."""

from html import escape
from typing import Any

from cm6.report.inspection import Table
from cm6.report.page import columns, html_table, whole_page
from cm6.report.plots import distinct_colours, line_plot, plot_key
from cm6.tables import table

_MOST_LINES = 12
_MEASURES = "loss", "perplexity", "bits per byte"


def _figures(score: dict[str, Any]) -> tuple[str, ...]:
    return f"{score['loss']:.4f}", f"{score['perplexity']:.5g}", f"{score['bits_per_byte']:.4f}"


def _training(document: dict[str, Any], score: dict[str, Any]) -> str:
    if score["seen"] is None:
        return "unknown"
    if document["seen_earlier"]:
        return "yes, in earlier training"
    if score["seen"]:
        return f"yes, from step {document['first_step']}"
    counts = document["occurrences"]
    return "no, but in the curriculum" if counts["training"] else "no, held out" if counts["validation"] else "no"


def _scores(report: dict[str, Any]) -> Table:
    documents = report["documents"]
    rows = [
        (document["id"], document["tokens"], score["step"], *_figures(score), _training(document, score))
        for document in documents
        for score in document["scores"]
    ]
    tokens = sum(document["tokens"] for document in documents)
    rows += [("(all)", tokens, score["step"], *_figures(score), "") for score in report["scores"] if documents[1:]]
    return Table(("document", "tokens", "step", *_MEASURES, "trained on"), rows)


def _by_token(document: dict[str, Any]) -> Table:
    losses = zip(document["token_texts"], *(score["token_losses"] for score in document["scores"]), strict=True)
    header = document["id"], *(f"step {score['step']}" for score in document["scores"])
    return Table(header, [(repr(text), *(f"{loss:.4f}" for loss in own)) for text, *own in losses])


def _tables(report: dict[str, Any]) -> list[Table]:
    return [_scores(report), *(_by_token(document) for document in report["documents"] if "token_texts" in document)]


def render_scores(report: dict[str, Any]) -> str:
    notes = [f"{report['empty_documents']:,} empty document(s) were left out."] * bool(report["empty_documents"])
    if lossy := [document["id"] for document in report["documents"] if document["unknown_tokens"]]:
        notes.append(
            f"WARNING: {len(lossy):,} document(s), such as {lossy[0]!r:.80}, have text that the tokenizer has no token "
            "for. That flatters their scores."
        )
    return "\n\n".join([*(table(one.rows, one.header) for one in _tables(report)), *notes])


def render_scores_page(report: dict[str, Any], name: str) -> str:
    shown = report["documents"][:_MOST_LINES]
    lines = {str(n): [(score["step"], score["loss"]) for score in one["scores"]] for n, one in enumerate(shown)}
    firsts = [(one["first_step"] - 1, one["first_step"]) for one in shown if one["first_step"]]
    colours = distinct_colours(len(shown))
    plot = line_plot("Loss", lines, report["step"], firsts, False, colours)
    about = f"The first {len(shown)} document(s). A shaded step is the first that fed one of them."
    key = plot_key([one["id"] for one in shown], colours)
    tables = "".join(f"<section>{html_table(one)}</section>" for one in _tables(report))
    return whole_page(f"cm6 eval: {name}", f"<p>{escape(about)}</p>{key}{columns(plot)}{tables}")
