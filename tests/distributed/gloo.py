import datetime

from torch import distributed
from torch.distributed import ProcessGroupGloo


def _with_one_worker(store, rank, size, timeout):
    """By default gloo has two worker threads, and both write the name of the last collective without a lock.

    When two collectives end together, that frees a string twice, and the process crashes some time later.
    """
    options = ProcessGroupGloo._Options()
    options._timeout, options._threads = timeout, 1
    options._devices = [ProcessGroupGloo.create_device(interface="lo")]
    return ProcessGroupGloo(store, rank, size, options)


def join_group(meeting_file, ranks, rank):
    distributed.Backend.register_backend("serial_gloo", _with_one_worker, devices=["cpu"])
    distributed.init_process_group("serial_gloo", f"file://{meeting_file}", datetime.timedelta(minutes=4), ranks, rank)
