"""Programs that train outside the main thread."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from common import BATCH, RANK, case, compiled, data, fit, mlp, run_cases, state


@case
def divided_in_a_thread():
    model = compiled(mlp())
    thread = threading.Thread(target=fit, args=[model])
    thread.start()
    thread.join()
    with ThreadPoolExecutor(1) as pool:
        history = pool.submit(fit, model).result()
    return state(model, loss=history["loss"], score=model.evaluate(*data(), BATCH, verbose=0))


@case
def whole_in_a_search():
    """The trials differ from rank to rank, and one is then trained on."""
    models, given = [compiled(mlp(width=8 + RANK + trial)) for trial in range(2)], data()
    with ThreadPoolExecutor(2) as pool:
        losses = [each["loss"] for each in pool.map(lambda model: fit(model, *given, shuffle=False), models)]
    return {**fit(models[0], *given, shuffle=False, epochs=1 + RANK), "losses": np.array(losses)}


run_cases()
