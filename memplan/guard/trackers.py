"""Switches experiment trackers off. They would get no answer, or with the network open record invented figures."""

from pathlib import Path


def trackers_off(folder: Path) -> dict[str, str]:
    return {
        "WANDB_MODE": "disabled",
        "COMET_START_ONLINE": "0",
        "COMET_AUTO_LOG_DISABLE": "1",
        "COMET_OFFLINE_DIRECTORY": str(folder / "comet"),
        "NEPTUNE_MODE": "debug",
        "CLEARML_OFFLINE_MODE": "1",
        "SWANLAB_MODE": "disabled",
        "MLFLOW_TRACKING_URI": f"sqlite:///{folder / 'mlflow.db'}",
        "DISABLE_MLFLOW_INTEGRATION": "TRUE",
        "TRACKIO_DIR": str(folder / "trackio"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
