"""Scripts that must end with the weights of one process."""

import exact_loaders
import exact_losses
import exact_models
import exact_optimizers
from common import run_cases

PARTS = [exact_optimizers, exact_models, exact_losses, exact_loaders]  # importing them registers their cases

if __name__ == "__main__":
    run_cases()
