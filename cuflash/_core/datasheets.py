"""What NVIDIA publishes about some GPUs: their rooflines, and enough to plan for them."""

from typing import NamedTuple

from cuflash._core.plan import Device

_SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # to a block, by architecture


class Datasheet(NamedTuple):
    driver_name: str
    arch: int
    multiprocessors: int
    l2_mib: int
    tflops: float  # dense 16-bit tensor-core products, summed in float32
    gigabytes_per_second: float

    @property
    def device(self) -> Device:
        shared_bytes, l2_bytes = _SHARED_KIB[self.arch] * 2**10, self.l2_mib * 2**20
        return Device(self.driver_name, self.arch, self.multiprocessors, shared_bytes, l2_bytes)


DATASHEETS = {
    "A100": Datasheet("NVIDIA A100-SXM4-80GB", 80, 108, 40, 312, 2039),
    "A100 40GB": Datasheet("NVIDIA A100-SXM4-40GB", 80, 108, 40, 312, 1555),
    "A100 PCIe": Datasheet("NVIDIA A100 80GB PCIe", 80, 108, 40, 312, 1935),
    "RTX 3090": Datasheet("NVIDIA GeForce RTX 3090", 86, 82, 6, 71, 936),
    "RTX 4090": Datasheet("NVIDIA GeForce RTX 4090", 89, 128, 72, 165, 1008),
    "L40S": Datasheet("NVIDIA L40S", 89, 142, 96, 362, 864),
    "H100": Datasheet("NVIDIA H100 80GB HBM3", 90, 132, 50, 989, 3350),
    "H100 PCIe": Datasheet("NVIDIA H100 PCIe", 90, 114, 50, 756, 2000),
    "H200": Datasheet("NVIDIA H200", 90, 132, 60, 989, 4800),
    "B200": Datasheet("NVIDIA B200", 100, 148, 126, 2250, 7700),
    "RTX 5090": Datasheet("NVIDIA GeForce RTX 5090", 120, 170, 96, 209, 1792),
}


def named_device(name: object) -> Device:
    """Takes a key of DATASHEETS or the driver's name, whatever its case and spacing."""
    known = ", ".join(map(repr, DATASHEETS))
    if not isinstance(name, str):
        raise TypeError(f"device is {name!r}; it must be None or one of {known}")
    for key, sheet in DATASHEETS.items():
        if _plain(name) in (_plain(key), _plain(sheet.driver_name)):
            return sheet.device
    raise ValueError(f"device is {name!r}; it must be None or one of {known}")


def datasheet_of(device: Device) -> Datasheet | None:
    """None for a GPU that is not listed, which includes a partition of one that is."""
    return next((sheet for sheet in DATASHEETS.values() if sheet.driver_name == device.name), None)


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
