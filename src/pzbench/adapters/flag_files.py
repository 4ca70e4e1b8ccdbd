"""A stream of flags written to a table file, a qp file or both."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

import numpy as np

from pzbench.adapters.ensembles import AncillaryColumns
from pzbench.adapters.qp_file import open_qp_writer
from pzbench.common.tables import open_writer
from pzbench.common.tables.writers.provenance import Provenance
from pzbench.common.terminal import ProgressCallback
from pzbench.survey.inference.flag_stream import FlagStream
from pzbench.survey.inference.pdf_column import drop_pdf_column


def write_flag_files(
    stream: FlagStream,
    table_path: Path | None,
    qp_path: Path | None,
    *,
    input_paths: Sequence[Path],
    overwrite: bool,
    provenance: Provenance,
    progress: ProgressCallback,
) -> None:
    """Write every file, or none if there is an error."""
    batches = stream.iter_batches_with_ids()
    first_batch, row_count = next(batches), 0
    with ExitStack() as writers:
        if qp_path:
            ancillary = AncillaryColumns.from_job(stream.job, stream.source)
            qp_writer = writers.enter_context(
                open_qp_writer(
                    qp_path,
                    first_batch,
                    stream.source.row_count,
                    ancillary,
                    input_paths,
                    overwrite,
                    provenance,
                )
            )
        if table_path:
            schema = drop_pdf_column(first_batch).schema
            write_batch = writers.enter_context(
                open_writer(table_path, schema, input_paths, overwrite, provenance=provenance)
            )
        for batch in chain([first_batch], batches):
            if qp_path:
                qp_writer.write(batch)
            if table_path:
                write_batch(drop_pdf_column(batch))
            row_count += len(batch)
            progress(row_count / (stream.source.row_count or np.inf))
        if qp_path:  # before the table is renamed to its final path, so a failure leaves neither
            qp_writer.finish()
    if stream.accept_shift:
        stream.print_skipped_check()
