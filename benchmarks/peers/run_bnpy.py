"""Run by `run_bnpy` in external.py, under bnpy's own interpreter (Python 3.9)."""

import importlib.util
import sys
import time

import numpy as np


def read_int(name: str) -> int:
    return int(np.fromfile(f"in/{name}").item())


def main() -> None:
    if importlib.util.find_spec("bnpy") is None:
        print("bnpy is not installed", file=sys.stderr)
        sys.exit(77)
    import bnpy

    x = np.fromfile("in/x").reshape(-1, read_int("columns"))
    data = bnpy.data.XData(x)
    settings = {
        "K": read_int("components"),
        # bnpy derives its random seeds from the task number.
        "taskID": read_int("seed") + 1,
        "initname": "randexamplesbydist",
        "nBatch": min(10, len(x)),
        "nLap": 1000,
        # Settled once no cluster's size moves by a row; the default of 0.01 only adds laps.
        "convergeThr": 1.0,
        # On separated clusters, delete moves triple the time and find nothing that merges miss.
        "moves": "merge,shuffle",
        # Merge early, try only the pairs that promise a gain, and stop soon after the last one.
        "m_startLap": 1,
        "m_pair_ranking_procedure": "obsmodel_elbo",
        "m_pair_ranking_do_exclude_by_thr": 1,
        "m_nStuckBeforeQuit": 1,
    }

    start = time.perf_counter()
    model, info = bnpy.run(
        data,
        "DPMixtureModel",
        "Gauss",
        "memoVB",
        doSaveToDisk=False,
        doWriteStdOut=False,
        **settings,
    )
    seconds = time.perf_counter() - start
    if info["lap_history"][-1] >= settings["nLap"]:
        sys.exit(f"bnpy did not converge in {settings['nLap']} laps")

    labels = model.calc_local_params(data)["resp"].argmax(axis=1)
    np.array(seconds).tofile("out/seconds")
    labels.astype(np.float64).tofile("out/labels")


if __name__ == "__main__":
    main()
