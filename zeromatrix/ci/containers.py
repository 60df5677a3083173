"""The Docker options without which a container sees no device, or its ranks run out of shared memory."""

import re

DEVICE_OPTIONS = {
    "cuda": "--gpus all",
    "rocm": "--device /dev/kfd --device /dev/dri --group-add video",
    # oneCCL finds the devices by the links in by-path, which --device doesn't pass on.
    "xpu": "--device /dev/dri -v /dev/dri/by-path:/dev/dri/by-path",
    "hpu": "--runtime habana -e HABANA_VISIBLE_DEVICES=all -e OMPI_MCA_btl_vader_single_copy_mechanism=none"
    " --cap-add sys_nice",
}
# Docker's default is 64 MB. This is a limit, and reserves nothing.
SHARED_MEMORY = "--shm-size 16g"
CHOOSES_DEVICES = re.compile(r"(^|\s)--(gpus|device|runtime)\b")
CHOOSES_MEMORY = re.compile(r"(^|\s)--(shm-size|ipc)\b|:/dev/shm\b")


def options(accelerator: str, own: str) -> str:
    """The user's `own` options, with the defaults for what those don't settle."""
    if accelerator not in DEVICE_OPTIONS:
        return own
    devices = "" if CHOOSES_DEVICES.search(own) else DEVICE_OPTIONS[accelerator]
    return " ".join(filter(None, [devices, "" if CHOOSES_MEMORY.search(own) else SHARED_MEMORY, own]))
