"""Reads a run's records, and says what is wrong with it. docs/diagnose.md has the rules."""

import collections
import dataclasses
import html
import textwrap
from collections.abc import Iterator

import numpy as np

from keras_extgrad.hooks.monitor.statistics import Timeline

_DEPTH_RATIO = 1e3  # Between two layers' norms.
_GROWTH = 1e2  # Of a norm, over the largest at the start.
_HUGE = 1e6
_DEAD = 0.75

_REMEDIES = {
    "non-finite": "If the norms grew first, lower the learning rate. Otherwise look for NaN in the "
    "data, or a log, root or division at zero. Monitor(stop_on_nonfinite=True) names the cause.",
    "exploding": "Lower the learning rate, give the optimizer a global_clipnorm, start from "
    "smaller weights, or normalise the inputs and the layers.",
    "vanishing": "Replace saturating activations such as sigmoid by ReLU with the he_normal "
    "initializer, or add normalisation layers or skip connections.",
    "dead": "Lower the learning rate, check the initial biases and the scale of the inputs, or "
    "use leaky_relu or gelu.",
}


@dataclasses.dataclass(frozen=True)
class _Finding:
    kind: str
    names: list[str]
    evidence: str

    @property
    def where(self) -> str:
        names = self.names
        if len(names) <= 12:
            return ", ".join(names)
        return f"{', '.join(names[:6])}, ..., {', '.join(names[-2:])} ({len(names)} in all)"


class Report(str):
    """The text of a diagnosis.

    Attributes:
        findings: The names of the layers, by what is wrong with their gradients.
    """

    findings: dict[str, list[str]]
    _html: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def diagnose(runs: list[Timeline]) -> Report:
    """The first of `runs` that shows a fault gives its evidence."""
    first: dict[str, _Finding] = {}
    for run in runs:
        for finding in _findings(run):
            first.setdefault(finding.kind, finding)
    found = [first[kind] for kind in _REMEDIES if kind in first]
    rows = [(f.kind.capitalize(), f.where, f.evidence, _REMEDIES[f.kind]) for f in found]
    paragraphs = [
        f"{_wrapped(f'{kind}: {where}', '')}\n{_wrapped(evidence, '  ')}\n{_wrapped(remedy, '  ')}"
        for kind, where, evidence, remedy in rows
    ]
    run = runs[0]
    fine = f"No fault found at {len(run.sites)} sites and {len(run.weights)} weights."
    report = Report("\n\n".join(paragraphs) or fine)
    report.findings = {finding.kind: finding.names for finding in found}
    header = _cells("th", ("Gradients", "Where", "Evidence", "Usual remedy"))
    table = f"<table>{header}{''.join(_cells('td', row) for row in rows)}</table>"
    report._html = table if rows else f"<p>{fine}</p>"
    return report


def _wrapped(text: str, indent: str) -> str:
    return textwrap.fill(text, 96, initial_indent=indent, subsequent_indent="  ")


def _cells(tag: str, texts: tuple[str, ...]) -> str:
    cells = (f'<{tag} style="text-align: left">{html.escape(text)}</{tag}>' for text in texts)
    return f"<tr>{''.join(cells)}</tr>"


def _findings(run: Timeline) -> Iterator[_Finding]:
    for names in (run.sites, run.weights):
        if (broken := run.broken(names)).any():
            start = broken.any(axis=0).argmax()
            evidence = f"They were first NaN or infinite at {run.unit} {run.times[start]}."
            yield _Finding("non-finite", _chosen(names, broken[:, start]), evidence)
    # The other faults are read from the times at which all was finite.
    is_sound = ~run.broken(run.sites + run.weights).any(axis=0)
    if not is_sound.any():
        return
    series = {key: values[is_sound] for key, values in run.series.items()}
    run = dataclasses.replace(run, times=run.times[is_sound], series=series)
    owned = _weights_by_site(run)
    # At a site without weights, a gradient's size may only reflect the units of the activation.
    layers = [name for name in run.sites if name in owned] or run.sites
    yield from _exploding(run, layers or run.weights)
    dead = list(_dead(run, owned))
    if dead:  # They explain a gradient of zero before them, and its remedy is theirs.
        before = set(run.sites[: run.sites.index(dead[0].names[-1])])
        is_starved = _lately(run, layers, "norm") == 0
        starved = before.intersection(_chosen(layers, is_starved))
        layers = [name for name in layers if name not in starved]
    yield from _vanishing(run, layers, owned)
    yield from dead


def _chosen(names: list[str], flags: np.ndarray) -> list[str]:
    return [name for name, flag in zip(names, flags, strict=True) if flag]


def _weights_by_site(run: Timeline) -> dict[str, list[str]]:
    """The weights whose paths go through each site's layer."""
    by_layer = collections.defaultdict(list)
    for weight in run.weights:
        for layer in weight.split("/")[:-1]:
            by_layer[layer].append(weight)
    owned = {site: by_layer[site.rpartition("/")[2]] for site in run.sites}
    for site, weights in owned.items():  # Layers in two blocks may have the same name.
        owned[site] = [weight for weight in weights if f"{site}/" in weight] or weights
    return {site: weights for site, weights in owned.items() if weights}


def _lately(run: Timeline, names: list[str], statistic: str) -> np.ndarray:
    """The last epoch's values, or the medians of the last steps, with zero for what is missing."""
    recent = run.table(names, statistic)[:, -1 if run.unit == "epoch" else -25 :]
    return np.median(np.nan_to_num(recent), axis=1)


def _exploding(run: Timeline, names: list[str]) -> Iterator[_Finding]:
    norms = np.nan_to_num(run.table(names, "norm"))
    if not norms.any():
        return
    start = norms[:, norms.any(axis=0).argmax()].max()
    if (flags := norms.max(axis=1) > min(_GROWTH * start, _HUGE)).any():
        evidence = (
            f"The largest norm was {start:.2g} at first, and {norms.max():.2g} at {run.unit} "
            f"{run.times[norms.max(axis=0).argmax()]}."
        )
        yield _Finding("exploding", _chosen(names, flags), evidence)
    now = _lately(run, names, "norm")
    if run.sites and now[-1] > 0 and (flags := now > _DEPTH_RATIO * now[-1]).any():
        evidence = _comparison(names, now, now.argmax(), -1)
        yield _Finding("exploding", _chosen(names, flags), evidence)


def _vanishing(run: Timeline, names: list[str], owned: dict[str, list[str]]) -> Iterator[_Finding]:
    now = _lately(run, names, "norm")
    # A gradient has not vanished if it is back at an earlier layer, as by a skip connection.
    flags = np.maximum.accumulate(now) * _DEPTH_RATIO < now.max(initial=0)
    if owned:  # Pooling spreads a site's gradient thin, but not that of the weights.
        of_weights = np.array([_lately(run, owned[name], "norm").max() for name in names])
        flags &= of_weights * _DEPTH_RATIO < of_weights.max()
    if flags.any():
        evidence = _comparison(names, now, 0, now.argmax())
        yield _Finding("vanishing", _chosen(names, flags), evidence)


def _comparison(
    names: list[str], norms: np.ndarray, first: int | np.intp, second: int | np.intp
) -> str:
    return (
        f"The norm is {norms[first]:.2g} at {names[first]}, against {norms[second]:.2g} at "
        f"{names[second]}."
    )


def _dead(run: Timeline, owned: dict[str, list[str]]) -> Iterator[_Finding]:
    shares = _lately(run, run.sites, "dead")
    for index, site in enumerate(run.sites):
        # Without that statistic: a gradient comes to a dead unit, and none goes on to its weights.
        has_bias = any(weight.endswith("/bias") for weight in owned.get(site, ()))
        if f"{site}/dead" not in run.series and has_bias and _lately(run, [site], "norm")[0] > 0:
            shares[index] = _lately(run, owned[site], "zeros").min()
    if (flags := shares >= _DEAD).any():
        evidence = f"{shares.max():.0%} of the units of {run.sites[shares.argmax()]} never fire."
        yield _Finding("dead", _chosen(run.sites, flags), evidence)
