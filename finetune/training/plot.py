"""`curves.png`: a run at a glance."""

import logging
import math

from finetune.checkpoint.run_folder import RunFolder
from finetune.storage.durable import staging_path
from finetune.training import metrics

_PANELS = {"loss": "Loss", "eval_loss": "Evaluation loss", "lr": "Learning rate", "grad_norm": "Gradient norm"}
_MOST_MARKED = 50


def draw_curves(run: RunFolder) -> None:
    try:
        # Not pyplot, which would look for a screen.
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        lines, figure = metrics.read(run.metrics), Figure(figsize=(10, 6.5))
        panels = figure.subplots(2, 2, sharex=True, gridspec_kw={"left": 0.08, "right": 0.98, "top": 0.94})
        for panel, (key, title) in zip(panels.flat, _PANELS.items(), strict=True):
            points = {line["step"]: math.nan if line[key] is None else line[key] for line in lines if key in line}
            panel.plot(list(points), list(points.values()), marker="." * (len(points) <= _MOST_MARKED), linewidth=1)
            panel.set_title(title if points else f"{title}: none")
            panel.xaxis.set_major_locator(MaxNLocator(6, integer=True))
            panel.grid(alpha=0.3)
        figure.supxlabel("Step")
        figure.savefig(staging_path(run.plot), format="png")
        staging_path(run.plot).replace(run.plot)
    except Exception:
        # Whatever went wrong, it is no reason to end a run.
        logging.getLogger(__name__).warning("%s was not drawn", run.plot, exc_info=True)
