"""Lets all ranks of a job share one GPU, which shows their values but not their throughput.

Python imports this at start-up when its directory is on PYTHONPATH. NCCL refuses two ranks on one
GPU of one node, so each rank claims its own node, and they connect over the loopback interface.
This works from chapter 03 on, where a rank selects its GPU by LOCAL_RANK.
"""

import os

if "LOCAL_RANK" in os.environ:
    os.environ["LOCAL_RANK"] = "0"
    os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"
    os.environ.update(NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo", NCCL_MNNVL_ENABLE="0")
