"""From a panel and a reference to predicted genes, one block of cells at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._engine.cells import Cells
from .._engine.dataset import Dataset
from .._engine.matrix import block_rows
from .._methods.cleaning import Cleaner
from .._numerics.sparse import row_sums, with_data
from .._numerics.workers import slices
from .._panels.calibration import MIN_TRANSFERRED
from .._panels.reference import Reference
from .._panels.slide import Slide, fit_slide
from .._problems import Declined, listing, warn
from . import arguments, keys
from .batches import check_complete, columns_of, is_auto, sample_columns
from .factors.ambient import runs_of
from .factors.cleaning import fit_ambient
from .features import GeneMatch, match_genes
from .options import Options
from .prepared import Input, prepare
from .raw import raw_data
from .study import Study

REFERENCE_CELLS, ANCHOR_CELLS = 20_000, 5000
MIN_CELLS, MIN_GENES = 50, 10
#: A `batch_key` group of fewer cells gets the model of all groups together.
MIN_SLIDE_CELLS = 200
#: Bounds on the share that is transferred, and on its mean with the agreement of the levels. docs/methods/panels.md
#: has the pairs of tissues that they were set between.
WARN_BELOW, REFUSE_BELOW = 0.5, 0.4
#: A reference with less evidence, whose levels agree this well, is of the right tissue but has no structure to lend.
FLAT_EVIDENCE, FLAT_LEVELS = 0.35, 0.3


@dataclass(frozen=True)
class Matched:
    """A panel beside a sample of a reference's cells."""

    panel: Input
    reference: Reference
    reference_var: pd.DataFrame
    genes: GeneMatch

    @classmethod
    def of(
        cls,
        adata: AnnData,
        reference: AnnData,
        options: Options,
        reference_layer: str | None,
    ) -> Matched:
        if options.batch_key != "auto":
            check_complete(adata.obs, columns_of(options.batch_key))
        panel = _prepared(adata, options)
        try:
            known = _prepared(reference, _reference_options(reference, reference_layer, options))
        except ValueError as error:
            raise ValueError(f"In the reference: {error}") from None
        dataset = max(known.protocols, key=len)
        if len(dataset) < MIN_CELLS:
            raise ValueError(f"The reference has {len(dataset)} cells with counts, and {MIN_CELLS} are needed.")
        cells = _own_molecules(known, dataset, dataset.sample(REFERENCE_CELLS))
        donor = Study.of(known.adata.obs).units.codes[cells.rows]
        described = Reference.of(cells.counts, cells.depth, donor, dataset.rng(), panel.workers)
        detections = np.where(panel.is_expression, panel.survey.cells_per_gene.sum(axis=0), -1)
        abundance, var = row_sums(described.rates), known.adata.var
        genes = match_genes(panel.adata.var, var, detections, abundance, options.gene_symbols)
        if (n_shared := np.count_nonzero(abundance[genes.places[genes.places >= 0]])) < MIN_GENES:
            raise ValueError(
                f"The reference detects {n_shared} of the panel's genes, and {MIN_GENES} are needed. {genes.advice}"
            )
        return cls(panel, described, var, genes)

    def named(self, wanted: list[str]) -> pd.Series:
        """The reference's rows for these genes, which may go by its index or by the panel's kind of name."""
        names = self.reference_var.index.append(self.genes.reference_names)
        if unknown := [name for name in wanted if name not in names]:
            raise ValueError(
                f"The reference lacks {listing(unknown)}. Its genes are like {listing(self.genes.reference_names[:3])}."
            )
        return pd.Series(arguments.gene_columns(names, wanted) % len(self.reference_var), wanted)

    def chosen(self, mask: np.ndarray | None = None) -> pd.Series:
        """The same for a mask. By default, for all genes that the reference detects."""
        rows = np.flatnonzero(self.reference.rates.getnnz(axis=1) if mask is None else mask)
        names, own = self.genes.reference_names[rows], self.reference_var.index[rows]
        return pd.Series(rows, names.where((names != "") & ~names.duplicated(), own))


@dataclass(frozen=True)
class Prediction:
    panel: Input
    slides: list[Slide]  # per `batch_key` group
    var: pd.DataFrame
    varm: dict[str, np.ndarray]
    record: dict[str, Any]
    unlike: np.ndarray  # per cell; `blocks` fills it in

    @classmethod
    def of(cls, matched: Matched, targets: pd.Series) -> Prediction:
        """`targets` are rows of the reference, under the names that the result is to have."""
        panel, rows = matched.panel, targets.to_numpy()
        slides = _fit_slides(matched, rows)
        is_refused = _check_fit(slides, panel.group_names if panel.is_grouped else None)
        on_panel = np.isin(rows, matched.genes.places)
        by_slide = np.array([slide.scores.reliability(slide.strength, on_panel) for slide in slides]).T * ~is_refused
        reliability = np.average(by_slide, axis=1, weights=np.bincount(panel.group_of)).astype(np.float32)
        columns = {keys.RELIABILITY: reliability, "on_panel": on_panel}
        var = pd.DataFrame(columns, pd.Index(targets.index, dtype=object))
        varm = {"reliability_by_slide": by_slide.astype(np.float32)} if panel.is_grouped else {}
        held_out = _held_out_table(slides, matched.genes.names, panel.group_names)
        record = {
            "summary": _summary(held_out, len(matched.reference.states)),
            "held_out": held_out,
            "slides": panel.group_names,
            "params": {name: vars(panel.options)[name] for name in ("layer", "scale", "batch_key", "gene_symbols")},
        }
        return cls(panel, slides, var, varm, record, is_refused[panel.group_of])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.unlike), len(self.var)

    def blocks(self) -> Iterator[np.ndarray]:
        """The values of all cells in order, as log(1 + counts per 10,000)."""
        parts = slices(self.shape[0], block_rows(max(self.shape[1], self.panel.matrix.shape[1])))
        return self.panel.workers.stream(self._block, parts, "Predicting")

    def _block(self, part: slice) -> np.ndarray:
        rows = np.arange(part.start, part.stop)
        given, groups = self.panel.matrix.take(rows), self.panel.group_of[part]
        values = np.empty((len(rows), self.shape[1]), np.float32)
        for group in np.unique(groups):
            own = np.flatnonzero(groups == group)
            values[own], unlike = self.slides[group](self.panel.readers[group](given[own], rows[own]).counts)
            self.unlike[rows[own]] |= unlike
        return np.log1p(values, out=values)

    def annotated(
        self, values: np.ndarray | None, obs: pd.DataFrame, obsm: dict[str, Any], uns: dict[str, Any]
    ) -> AnnData:
        """The result, once all blocks are done."""
        obs = obs.assign(**{keys.UNLIKE_REFERENCE: self.unlike})
        return AnnData(values, obs, self.var, uns | {keys.PREDICTED: self.record}, obsm=obsm, varm=self.varm)


def is_for_plots(uns_key: str) -> bool:
    return uns_key.endswith("_colors") or uns_key == "spatial"


def _prepared(adata: AnnData, options: Options) -> Input:
    arguments.check_adata(adata)
    if options.use_raw:
        adata, options = raw_data(adata), replace(options, use_raw=False)
    if is_auto(options.batch_key):  # conditions may share a slide, and calibrating each alone would level them
        options = options.with_found_batches(sample_columns(adata.obs, conditions=False))
    return prepare(adata, replace(options, gene_symbols=None))


def _reference_options(reference: AnnData, layer: str | None, options: Options) -> Options:
    """By default `raw` is read if it has more genes, and `raw` or the counts if `X` has been scaled."""
    arguments.check_adata(reference)
    use_raw = False
    if layer is None:
        is_usable = reference.X is not None and arguments.starts_non_negative(reference.X)
        use_raw = reference.raw is not None and (reference.raw.n_vars > reference.n_vars or not is_usable)
        layer = "counts" if not (use_raw or is_usable) and "counts" in reference.layers else None
    return Options(layer, use_raw, batch_key="auto", n_jobs=options.n_jobs, rng=options.rng)


def _own_molecules(data: Input, dataset: Dataset, cells: Cells) -> Cells:
    """These cells of a reference without their ambient RNA, which would be painted over the whole slide."""
    sampled = replace(
        dataset,
        rows=cells.rows,
        genes_per_cell=cells.counts.getnnz(axis=1),
        cells_per_gene=cells.counts.getnnz(axis=0),
        samples={len(cells): cells},
    )
    try:
        model = fit_ambient(sampled, runs_of(data))
    except Declined:
        return cells
    if not model.ambient.is_found:
        return cells
    cleaner = Cleaner.of(model, pd.util.hash_array(data.adata.var_names.to_numpy(object)))
    left = dataset.workers.map(lambda part: cleaner(cells[part]), slices(len(cells), 256), "Ambient RNA")
    counts = with_data(cells.counts, np.concatenate(left)).copy()
    counts.eliminate_zeros()
    return replace(cells, counts=counts)


def _fit_slides(matched: Matched, targets: np.ndarray) -> list[Slide]:
    places, fitted = matched.genes.places, dict[int, Slide]()

    def suffices(dataset: Dataset, n_cells: int) -> bool:
        return len(dataset) >= n_cells and int(np.count_nonzero(dataset.cells_per_gene[places >= 0])) >= MIN_GENES

    def fit(dataset: Dataset) -> Slide:
        if not suffices(dataset, MIN_CELLS):
            raise ValueError(f"The panel needs {MIN_CELLS} cells, with counts of {MIN_GENES} of the reference's genes.")
        sample = dataset.sample(ANCHOR_CELLS).counts
        dataset.samples.clear()
        return fit_slide(sample, places, matched.reference, targets, dataset.seed, dataset.workers)

    def of_all(dataset: Dataset) -> Slide:
        if id(dataset) not in fitted:
            fitted[id(dataset)] = fit(dataset)
        return fitted[id(dataset)]

    return [fit(own) if suffices(own, MIN_SLIDE_CELLS) else of_all(own.joint) for own in matched.panel.datasets()]


def _check_fit(slides: list[Slide], names: list[str] | None) -> np.ndarray:
    """Per slide: is the reference of another tissue. Raises if that holds for all of them."""
    transferred = np.array([slide.scores.transferred for slide in slides])
    levels = np.array([slide.level_agreement for slide in slides])
    evidence = np.array([slide.scores.evidence.mean() for slide in slides])
    is_flat = (transferred < MIN_TRANSFERRED) & (evidence < FLAT_EVIDENCE) & (levels >= FLAT_LEVELS)
    is_poor = ~is_flat & (transferred < WARN_BELOW)
    is_wrong = is_poor & ((transferred + levels) / 2 < REFUSE_BELOW)

    def reason(which: np.ndarray) -> str:
        return (
            f"With the panel's own genes held out, it reaches {transferred[which].mean():.0%} of the "
            f"correlation that the slide allows, and the genes' mean levels agree at r = {levels[which].mean():.2f}."
        )

    def where(which: np.ndarray) -> str:
        return "this panel" if names is None else f"the slides {listing(np.array(names)[which])}"

    if is_wrong.all():
        raise ValueError(
            f"The reference seems to be of another tissue or species. {reason(is_wrong)} Use a reference that holds "
            "the slide's cell types."
        )
    if is_wrong.any():
        warn(f"The reference does not fit {where(is_wrong)}, whose cells are all flagged. {reason(is_wrong)}")
    if (is_doubtful := is_poor & ~is_wrong).any():
        warn(f"The reference fits {where(is_doubtful)} poorly, and may be of another tissue. {reason(is_doubtful)}")
    if is_flat.any():
        warn(
            f"Within the reference, the genes of {where(is_flat)} do not predict each other, so the reliability "
            "is zero. The reference may be too small, or hold none of the cell types that the panel tells apart."
        )
    return is_wrong


def _held_out_table(slides: list[Slide], genes: pd.Index, names: list[str]) -> pd.DataFrame:
    tables = [
        pd.DataFrame(
            {
                "slide": name,
                "gene": genes[slide.predictors],
                "r": slide.scores.r,
                "r_chance": slide.scores.r_chance,
                "r_own": slide.scores.r_own,
                "reliability": slide.scores.reliability(slide.scores.strength, on_panel=True),
            }
        )
        for slide, name in zip(slides, names, strict=True)
    ]
    return pd.concat(tables, ignore_index=True)


def _summary(held_out: pd.DataFrame, n_reference_cells: int) -> str:
    low, median, high = held_out["r"].quantile([0.25, 0.5, 0.75])
    return (
        f"When {held_out['gene'].nunique():,} genes of the panel were held out, a fifth at a time, and predicted from "
        f"{n_reference_cells:,} reference cells, predicted and measured values correlated across cells at a median r "
        f"of {median:.2f} (quartiles {low:.2f} to {high:.2f}), against {held_out['r_chance'].median():.2f} without a "
        f"reference and {held_out['r_own'].median():.2f} for a regression trained on the measured gene itself."
    )
