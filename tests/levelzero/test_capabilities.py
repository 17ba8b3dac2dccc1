"""The probe over a replay of what Intel's drivers answered, and over what its compiler made."""

import copy
import json

import pytest

import emu
import levelzero
from emu._runtime import Refusal
from levelzero._backend.selection import select
from levelzero._capi import HEADER
from levelzero._probe.queries import DOT_PRODUCT
from levelzero._records import Answer
from tests.levelzero.expected import EXPECTED, summary
from tests.support import DATA

CASES = json.loads((DATA / "levelzero" / "observed_devices.json").read_text())["cases"]
COMPILED = json.loads((DATA / "levelzero" / "observed_compiler.json").read_text())["devices"]
CHAINED = {
    0x20043: ("dotproduct_ext", "ze_device_compute_dotproduct_ext_properties_t"),
    0x30013: ("intel_module_dp", "ze_intel_device_module_dp_exp_properties_t"),
    0x1000F: ("ip_version", "ze_device_ip_version_ext_t"),
    0x10005: ("eu_count", "ze_eu_count_ext_t"),
    0x20041: ("usable_memory", "ze_device_usablemem_size_ext_properties_t"),
}


class Replay(emu.Runtime):
    """One recorded driver, behind an old loader."""

    header = HEADER
    misuse_code = failure_code = timeout_code = 0x7FFFFFFE

    def __init__(self, driver):
        super().__init__(levelzero.ffi, "replay", emu.Faults())
        self.driver = driver
        self.objects = [None]

    def live(self):
        return {}

    def hand_out(self, count, items, things):
        count[0] = len(things)
        for index, thing in enumerate(things if items else ()):
            self.objects.append(thing)
            items[index] = self.ffi.cast("void *", len(self.objects) - 1)
        return 0

    def find(self, handle):
        return self.objects[int(self.ffi.cast("uintptr_t", handle))]

    def fill(self, struct, fields):
        if fields.get("result"):
            raise Refusal(fields["result"])
        for name, value in fields.items():
            if isinstance(value, dict):
                value = {"id": bytes.fromhex(value["id"])}
            if name not in ("result", "written"):
                setattr(struct, name, value.encode() if isinstance(value, str) else value)

    def fill_all(self, count, items, rows):
        count[0] = len(rows)
        for index, row in enumerate(rows if items else ()):
            self.fill(items[index], row)
        return 0

    def answer(self, device, struct, key):
        self.fill(struct, self.find(device)[key])
        if struct.pNext:
            key, kind = CHAINED[self.ffi.cast("ze_base_properties_t *", struct.pNext).stype]
            self.fill(self.ffi.cast(f"{kind} *", struct.pNext), self.find(device).get(key, {}))
        return 0

    def zeInit(self, flags):
        return 0

    def zeDriverGet(self, count, items):
        return self.hand_out(count, items, [self.driver])

    def zeDriverGetApiVersion(self, driver, version):
        version[0] = self.driver["api_version"]
        return 0

    def zeDriverGetProperties(self, driver, properties):
        properties.driverVersion = self.driver["driver_version"]
        return 0

    def zeDriverGetExtensionProperties(self, driver, count, items):
        return self.fill_all(count, items, [{"name": name} for name in self.driver["extensions"]])

    def zeDeviceGet(self, driver, count, items):
        return self.hand_out(count, items, self.driver["devices"])

    def zeDeviceGetSubDevices(self, device, count, items):
        return self.hand_out(count, items, self.find(device)["sub_devices"])

    def zeDeviceGetMemoryProperties(self, device, count, items):
        return self.fill_all(count, items, self.find(device)["memory"])

    def zeDeviceGetProperties(self, device, struct):
        return self.answer(device, struct, "properties")

    def zeDeviceGetComputeProperties(self, device, struct):
        return self.answer(device, struct, "compute")

    def zeDeviceGetModuleProperties(self, device, struct):
        return self.answer(device, struct, "module")

    def zeDevicePciGetPropertiesExt(self, device, struct):
        return self.answer(device, struct, "pci")


def replay(case, listed=(), **changes):
    """Probe a recorded case, with some of its first device's answers changed."""
    (driver,) = copy.deepcopy(CASES[case]["drivers"])
    driver["extensions"].update(dict.fromkeys(listed, 0x10000))
    for key, fields in changes.items():
        answers = driver["devices"][0]
        answers[key] = {} if fields is None else answers.get(key, {}) | fields
    runtime = Replay(driver)
    records = levelzero.probe(runtime.lib)
    assert not runtime.misuse
    return records


def supported(record):
    return record.dp4a.supported, record.dpas.supported, record.bdpas.supported


MODERN = [case for case in CASES if not case.endswith("22.43")]


@pytest.mark.parametrize("case", MODERN)
def test_every_product(case):
    records = replay(case)
    assert len(records) == (2 if case.endswith(("flat", "combined")) else 1)
    for record in (*records, *records[0].sub_devices):
        assert summary(record) == EXPECTED[case.partition("@")[0]]
        assert record.dpas.source == "intel_module_properties"
        assert record.family
        assert record.notes == ()
        assert not record.dpas or record.dpas.simd_widths == record.sub_group_sizes[:1]


@pytest.mark.parametrize("case", MODERN)
def test_the_ip_version_alone_gives_the_same(case):
    record = replay(case, intel_module_dp=None, module={"flags": 1})[0]
    assert summary(record) == EXPECTED[case.partition("@")[0]]
    assert {record.dp4a.source, record.dpas.source, record.bdpas.source} == {"ip_version"}


@pytest.mark.parametrize("case", sorted(set(CASES) - set(MODERN)))
def test_an_old_driver_leaves_everything_unknown(case):
    (record,) = replay(case)
    assert supported(record) == (None, None, None)
    assert (record.driver.version, record.ip_version) == ("1.3.24595", None)
    assert record.can_multiply("int8") == Answer(None)


def test_the_module_flag_is_the_last_resort():
    (record,) = replay("dg2@22.43", module={"flags": 13})
    assert (supported(record), record.dp4a.source) == ((True, None, None), "module_flags")
    assert record.can_multiply("int8", out="int32") == Answer(True, "dp4a")


def test_xe_lp_has_dp4a_although_old_drivers_clear_both_flags():
    (record,) = replay("tgllp", intel_module_dp={"flags": 0}, module={"flags": 5})
    assert (record.dp4a.supported, record.dp4a.source) == (True, "ip_version")


@pytest.mark.parametrize("ip", [(40, 0), (35, 12), (20, 3), (12, 62)])
@pytest.mark.parametrize("flags", range(4))
def test_a_future_gpu_has_what_the_driver_says_and_the_rest_is_unknown(ip, flags):
    version = {"ipVersion": ip[0] << 22 | ip[1] << 14}
    changes = {"intel_module_dp": {"flags": flags}, "module": {"flags": 1}}
    (record,) = replay("cri", ip_version=version, **changes)
    assert supported(record) == (bool(flags & 1), bool(flags & 2), None)
    assert record.dpas.simd_widths == record.dpas.input_types == (None if flags & 2 else ())
    assert (record.ip_version, record.family) == ((*ip, 0), None)
    assert record.can_multiply("bfloat16").supported is None


@pytest.mark.parametrize("release", range(6))
def test_every_release_of_xe3_is_known(release):
    (record,) = replay("ptl-h", ip_version={"ipVersion": 30 << 22 | release << 14})
    assert (summary(record), record.notes) == ((True, 16, False), ())


def test_what_the_extension_leaves_unsaid_comes_from_the_next_step():
    words = {"dp_caps": 0x21, "dpas_input_types": 1 << 5}  # DP4A, depth 8, float16; no more
    (record,) = replay("bmg-g21", [DOT_PRODUCT], dotproduct_ext=words)
    assert (record.dpas.simd_widths, record.dpas.input_types) == ((16,), ("float16",))
    assert "DPAS: simd_widths, row_counts, output_types from ip_version" in record.notes[1]
    assert {program.type for program in select(record) if program.width} == {"float16"}


@pytest.mark.parametrize(("case", "flags"), [("cri", 1), ("mtl-h", 3)])
def test_the_driver_outranks_the_table(case, flags):
    (record,) = replay(case, intel_module_dp={"flags": flags})
    assert supported(record) == (True, flags == 3, None)
    assert "ip_version says" in record.notes[0]


def test_the_extension_outranks_everything_but_only_when_listed():
    words = {"dp_caps": 0x1201, "dpv4_input_types": 0x800, "dpv4_output_types": 1}
    assert supported(replay("bmg-g21", dotproduct_ext=words)[0]) == (True, True, False)
    (record,) = replay("bmg-g21", [DOT_PRODUCT], dotproduct_ext=words)
    assert supported(record) == (True, False, False)
    assert record.notes == ("DPAS: extension says no, but intel_module_properties says yes",)
    assert (record.extension_words[0], record.unknown_capability_bits) == (0x1201, 0x1200)


@pytest.mark.parametrize("result", [0, 0x78000003])
def test_an_extension_that_is_listed_but_not_filled_is_passed_over(result):
    (record,) = replay("bmg-g21", [DOT_PRODUCT], dotproduct_ext={"result": result})
    assert summary(record) == (True, 16, False)
    assert "does not fill" in record.notes[0]


def test_intels_table_is_not_applied_to_another_vendor():
    (record,) = replay("bmg-g21", properties={"vendorId": 0x1234})
    assert (supported(record), record.ip_version) == ((True, None, None), None)


def test_the_limits_that_a_backend_needs():
    (record,) = replay("pvc-2tile-composite")
    assert (record.driver.version, record.driver.api_version) == ("1.3.39122", (1, 15))
    assert (str(record.ip_version), record.execution_units) == ("12.60.7", 1024)
    assert (record.memory_size, record.max_allocation) == (27487789056, 27487789056)
    assert (record.local_memory_size, record.sub_group_sizes) == (131072, (16, 32))
    assert (record.max_total_group_size, record.max_group_size) == (1024, (1024, 1024, 1024))
    assert (record.max_group_count, record.spirv_version) == ((2**32 - 1,) * 3, (1, 5))
    assert (record.fp16, record.fp64, record.integrated) == (True, True, False)
    parts = [(part.device, part.execution_units) for part in record.sub_devices]
    assert parts == [("levelzero:0.0", 512), ("levelzero:0.1", 512)]


QUESTIONS = {
    "i8": ("int8", "int8", "int32"),
    "u8_i8": ("uint8", "int8", "int32"),
    "i4": ("int4", "int4", "int32"),
    "i2": ("int2", "int2", "int32"),
    "f16": ("float16", "float16", "float32"),
    "bf16": ("bfloat16", "bfloat16", "float32"),
    "f16_acc_f16": ("float16", "float16", "float16"),
    "bf16_acc_bf16": ("bfloat16", "bfloat16", "bfloat16"),
    "tf32": ("tf32", "tf32", "float32"),
    "e2m1": ("e2m1", "e2m1", "float32"),
}


@pytest.mark.parametrize("product", COMPILED)
def test_answers_match_what_intels_compiler_emits(product):
    (record,) = replay(product)
    made = COMPILED[product]
    for case, types in QUESTIONS.items():
        assert (record.can_multiply(*types).path == "dpas") == made[case].startswith("dpas."), case
    scaled = record.can_multiply("float16", scale="uint8")
    assert scaled.supported is made["f16_scaled"].startswith("bdpas.")


@pytest.mark.parametrize(
    ("chip", "case"),
    [
        ("tgl", "tgllp"),
        ("dg2", "acm-g10"),
        ("mtl", "mtl-h"),
        ("pvc", "pvc"),
        ("bmg", "bmg-g21"),
        ("cri", "cri"),
    ],
)
def test_each_virtual_chip_answers_as_intels_driver_does(chip, case):
    (virtual,), (real,) = levelzero.probe(emu.runtime(chip).lib), replay(case)
    for field in (
        *("dp4a", "dpas", "bdpas", "ip_version", "integrated", "sub_group_sizes", "fp16", "fp64"),
        *("local_memory_size", "max_total_group_size", "max_group_count", "spirv_version"),
    ):
        assert getattr(virtual, field) == getattr(real, field), field
    assert set(virtual.driver.extensions) <= set(real.driver.extensions)
