"""Writes a job's report, after its real work is safe."""

import logging
from dataclasses import replace

from dasknw.batch.inputs import Inputs
from dasknw.batch.record import Record
from dasknw.engine.refits import robustly
from dasknw.engine.survey import settled
from dasknw.options import Regression
from dasknw.report.file import write
from dasknw.storage.requests import redact

log = logging.getLogger("dasknw")


def write_report(command: str, inputs: Inputs, options: Regression, facts: Record) -> None:
    """Draw the fit for these resolved options. A failure is only a warning."""
    job = inputs.job
    if not job.report:
        return
    try:
        from dasknw.report.page import render
        from dasknw.report.slices import slices

        with inputs.surveyed(whole=True, cached=True) as run:
            run = settled(run, options)
            run = replace(run, reuse=run.reuse and run.reuse.for_report())
            drawn = slices(robustly(run, options), options)
        write(job.report, job.storage_options, render(command, facts, drawn))
    except Exception as error:
        message = f"The work is done, but the report {job.report} was not written."
        log.warning(redact(f"{message} {type(error).__name__}: {error}", job.storage_options))
    else:
        log.info("Wrote the report %s", redact(job.report, job.storage_options))
