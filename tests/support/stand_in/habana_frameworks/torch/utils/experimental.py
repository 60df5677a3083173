import enum

synDeviceType = enum.Enum("synDeviceType", ["synDeviceGaudi", "synDeviceGaudi2"])


def _get_device_type():
    return synDeviceType.synDeviceGaudi2


def _is_fp16_supported():
    return True
