"""On PYTHONPATH, it logs selected calls in every Python process, and injects a fault.

The variable SPY has its settings; see `runs.create_spy_environment`.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

SETTINGS = json.loads(os.environ["SPY"])
FAULT = SETTINGS["fault"]
LOGGED_FUNCTIONS = {"ExtractionModule.predict_step", "FitDriver.fit_model", "GaussianMixture.fit"}
TOOL_ID = 4  # of sys.monitoring; debuggers and profilers reserve 0, 1, 2 and 5


def inject_fault():
    if FAULT.get("skip_count"):
        FAULT["skip_count"] -= 1
        return
    while not Path(FAULT.get("wait_for", ".")).exists():
        time.sleep(0.01)
    if "local_rank" in FAULT and FAULT["local_rank"] != os.environ["LOCAL_RANK"]:
        return
    if "delay_seconds" in FAULT:
        time.sleep(FAULT.pop("delay_seconds"))
    if "signal" in FAULT:
        os.kill(os.getpid(), getattr(signal, FAULT["signal"]))
    if "error" in FAULT:
        raise OSError(FAULT["error"])


def on_function_start(code, offset):
    name = code.co_qualname
    if name == FAULT.get("function"):
        inject_fault()
    elif name not in LOGGED_FUNCTIONS:
        return sys.monitoring.DISABLE
    batch = sys._getframe(1).f_locals.get("batch")
    image_paths = [str(image.path) for image in batch[0]] if isinstance(batch, tuple) else []
    with Path(SETTINGS["log"]).open("a") as log:
        log.write(json.dumps([os.getpid(), name, image_paths]) + "\n")
    return None


def on_audit_event(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(FAULT["renamed_path"]):
        inject_fault()


sys.monitoring.use_tool_id(TOOL_ID, "spy")
sys.monitoring.register_callback(TOOL_ID, sys.monitoring.events.PY_START, on_function_start)
sys.monitoring.set_events(TOOL_ID, sys.monitoring.events.PY_START)
if "renamed_path" in FAULT:
    sys.addaudithook(on_audit_event)
