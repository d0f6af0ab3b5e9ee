"""The script that derives profiles, on small tables in each vendor's format."""

import pytest

import onnxgraft
from onnxgraft.errors import InputError
from onnxgraft.model.dtypes import DTYPES
from scripts.vendor_tables.__main__ import update_profile
from tests.support import write_pack

ORT_TABLE = """
## Operators implemented by CPUExecutionProvider
|**Operator Domain:** *ai.onnx*||||
|Det|*in* X:**T**<br> *out* Y:**T**|11+|**T** = tensor(float)|
## Operators implemented by CUDAExecutionProvider
| Op Name | Parameters | OpSet Version | Types Supported |
|---|---|---|---|
|**Operator Domain:** *ai.onnx*||||
|Cast|*in* a:**T1**<br> *out* b:**T2**|[6, 25]|**T1** = tensor(float)<br/> **T2** = tensor(bool), tensor(int32)|
|MaxPool|*in* X:**T**<br> *out* Y:**T**|12+|**T** = tensor(float), tensor(float16)|
|||[8, 11]|**T** = tensor(float)|
|Pad|*in* a:**T**<br> *out* b:**T**|21+|**T** = tensor(float)|
|||[2, 18]|**T** = tensor(float)|
|Where|*in* c:**B**<br> *in* X:**T**<br> *in* Y:**T**|9+|**B** = tensor(bool)<br/> **T** = tensor(int64)|
| |
|**Operator Domain:** *com.microsoft*||||
|Gelu|*in* X:**T**<br> *out* Y:**T**|1+|**T** = tensor(float16)|
|**Operator Domain:** *com.ms.internal.nhwc*||||
|Conv|*in* X:**T**<br> *out* Y:**T**|11+|**T** = tensor(float)|
"""
CORE_ML_SOURCES = {
    "op_builder_factory.cc": """CreateBasicOpBuilder("Conv", r); CreateBasicOpBuilder("QuickGelu", r);
        CreateTypedOpBuilder("Pad", r); CreateLegacyOpBuilder("LRN", r); // CreateBasicOpBuilder("Range", r);""",
    "impl/base_op_builder.h": """int GetMinSupportedOpSet(const Node&) const { return 1; }
        int GetMaxSupportedOpSet(const Node&) const { return 21; }""",
    "impl/base_op_builder.cc": "bool B::IsInputDtypeSupport() {\n return t == TensorProto_DataType_FLOAT;\n}",
    "impl/basic_op_builder.cc": "SupportsMLProgram() const override { return true; } void CreateBasicOpBuilder() {}",
    "impl/legacy_op_builder.cc": "void CreateLegacyOpBuilder() {}",
    "impl/typed_op_builder.cc": """SupportsMLProgram() const override { return true; } void CreateTypedOpBuilder() {}
        int GetMinSupportedOpSet(const Node&) const override { return 11; }
bool T::HasSupportedInputsImpl() {\n return t == TensorProto_DataType_FLOAT16;\n}""",
}


def derive_catalogue(directory, table_format, tables):
    """`tables` maps each version to its text, or to the path of its directory."""
    profile = write_pack(directory / "acme.json", targets=[{"name": "acme", "version": max(tables)}])
    paths = {version: directory / f"{version}.md" if type(table) is str else table for version, table in tables.items()}
    for version, table in tables.items():
        if type(table) is str:
            paths[version].write_text(table)
    update_profile(table_format, profile, [f"{version}={path}" for version, path in paths.items()])
    return onnxgraft.load_rules(profile)


def list_opsets(target, op, dtype):
    return [opset for opset in range(10, 25) if target.has_kernel_at(op, opset, DTYPES[dtype])]


def test_ort_table_gives_the_opsets_of_each_dtype_and_release(tmp_path):
    newer = ORT_TABLE.replace("|12+|", "|[12, 22]|").replace("|Gelu|", "|FastGelu|")
    catalogue = derive_catalogue(tmp_path, "cuda", {"1.1": ORT_TABLE, "1.2": ORT_TABLE, "1.3": newer})
    old, new = catalogue.get_target("acme@1.2.5"), catalogue.get_target("acme")
    assert old.operators.keys() == {"Cast", "MaxPool", "Pad", "Where", "com.microsoft.Gelu"}
    assert new.operators.keys() ^ old.operators.keys() == {"com.microsoft.Gelu", "com.microsoft.FastGelu"}
    assert new.older_operators.keys() == {"1.3"}
    assert list_opsets(old, "MaxPool", "float") == list(range(10, 22))
    assert list_opsets(old, "MaxPool", "float16") == list(range(12, 22))
    assert list_opsets(new, "MaxPool", "float") == list(range(10, 25))
    assert list_opsets(new, "Pad", "float") == [*range(10, 19), 21, 22]
    assert new.operators["Where"] == {DTYPES["int64"]}
    assert new.results["Cast"] == {DTYPES["bool"], DTYPES["int32"]}


def test_cpu_table_removes_only_later_dtypes_from_a_probed_profile(tmp_path):
    target = {"name": "acme", "version": "1.2", "operators": {"Det": "double float float16", "Mish": "float"}}
    (tmp_path / "old.md").write_text(ORT_TABLE)
    (tmp_path / "new.md").write_text(ORT_TABLE.replace("(float)|", "(double), tensor(float), tensor(float16)|", 1))
    profile = write_pack(tmp_path / "acme.json", targets=[target])
    update_profile("cpu", profile, [f"1.1={tmp_path}/old.md", f"1.2={tmp_path}/new.md"])
    entry = onnxgraft.load_rules(profile).get_target("acme").to_json()
    assert (entry["operators"], entry["older_operators"]) == (target["operators"], {"1.2": {"Det": "float float16"}})


def test_tensorrt_table_gets_the_dtypes_that_it_omits(tmp_path):
    table = "| Operator | Supported |\n| Abs | Y | FP16, INT32 |\n| Det | N |\n| NonZero | Y | FP32 | a remark"
    target = derive_catalogue(tmp_path, "tensorrt", {"9.0": table}).get_target("acme")
    assert target.operators.keys() == {"Abs", "NonZero"}
    assert target.operators["Abs"] == {DTYPES[name] for name in ("float16", "int32", "int64")}
    assert target.can_run("NonZero", DTYPES["bool"])


def test_core_ml_builders_count_only_with_ml_program_support(tmp_path):
    (tmp_path / "impl").mkdir()
    for name, text in CORE_ML_SOURCES.items():
        (tmp_path / name).write_text(text)
    target = derive_catalogue(tmp_path, "coreml", {"1.22": tmp_path}).get_target("acme")
    assert target.operators.keys() == {"Conv", "Pad", "com.microsoft.QuickGelu"}
    assert list_opsets(target, "Conv", "float") == list(range(10, 22))
    assert list_opsets(target, "Pad", "float16") == list(range(11, 23))
    assert not target.can_run("Pad", DTYPES["float"])


@pytest.mark.parametrize(
    ("table_format", "tables", "message"),
    [
        ("directml", {"1.1": ORT_TABLE}, r"1\.1\.md lists no kernels in the format 'directml'"),
        ("cuda", {"1.1": ORT_TABLE.replace("12+", "new")}, r"1\.1\.md: 'new' is not an opset version"),
        ("coreml", {"1.1": ""}, "cannot read the table .*op_builder_factory.cc"),
        ("cuda", {"latest": ORT_TABLE}, "is not VERSION=PATH"),
    ],
)
def test_bad_table_is_an_error(tmp_path, table_format, tables, message):
    with pytest.raises(InputError, match=message):
        derive_catalogue(tmp_path, table_format, tables)
