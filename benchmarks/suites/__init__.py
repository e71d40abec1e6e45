"""The suites, in the order in which they run."""

from benchmarks.suites import (
    dpo,
    fine_tuning,
    host_time,
    memory,
    muon,
    offloaded_update,
    saving,
    startup,
    throughput,
    tokenization,
)

SUITES = {
    "one_device": throughput.ONE_DEVICE,
    "two_ranks": throughput.TWO_RANKS,
    "host_time": host_time.SUITE,
    "fine_tuning": fine_tuning.SUITE,
    "dpo": dpo.SUITE,
    "muon": muon.SUITE,
    "saving": saving.SUITE,
    "startup": startup.SUITE,
    "offloaded_update": offloaded_update.SUITE,
    "memory": memory.SUITE,
    "tokenization": tokenization.TOKENIZATION,
    "data_startup": tokenization.DATA_STARTUP,
}
GPU_SUITE_NAMES = ("one_device", "two_ranks", "saving")
