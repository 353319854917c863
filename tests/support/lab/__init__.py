"""The lab: a stand-in NVIDIA driver, and whole simulated machines to run the real command line on."""

from tests.support.lab.driver import stand_in_driver
from tests.support.lab.staging import Staged, stage

__all__ = ["Staged", "stage", "stand_in_driver"]
