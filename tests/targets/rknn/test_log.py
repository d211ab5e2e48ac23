from hypothesis import given, settings
from hypothesis import strategies as st

from onnxport.runners.worker import plain_log
from onnxport.targets.rknn.build_log import Layer, cause_of, compiler_errors, last_error, layers
from support import FUZZ

TABLE = """D RKNN: [10:00:00.000]    Network Layer Information Table
D RKNN: [10:00:00.000] 0    InputOperator  FLOAT16  CPU    \\          (1,3,8,8)  0/0/0       0   InputOperator:x
D RKNN: [10:00:00.000] 1    Conv           INT8     NPU    (1,3,8,8)  (1,3,8,8)  62/128/128  0
D RKNN: [10:00:00.000] 2    Atan           FLOAT16  CPU    (1,3,8,8)  (1,3,8,8)  0/0/0       1   Atan:/head/Atan:0
E RKNN: [10:00:00.000] Unkown op target: 0
"""


def test_only_the_last_table_counts_and_the_false_alarm_is_no_error():
    assert layers(TABLE * 2) == [Layer("Conv", "INT8", "NPU", ""), Layer("Atan", "FLOAT16", "CPU", "/head/Atan:0")]
    assert last_error(TABLE) is None
    assert last_error(f"E build: no dataset\n{TABLE}") == "build: no dataset"


def test_errors_of_one_kind_are_counted_together():
    lines = [f"E RKNN: [10:00:00.000] REGTASK: too wide, value: {value}\n" for value in ("0x2170", "0x41af")]
    assert compiler_errors(TABLE) == []
    (error,) = compiler_errors(TABLE + "".join(lines))
    assert (error.message, error.count) == ("REGTASK: too wide, value: 0x2170", 2)


def test_a_log_holds_no_folder_of_this_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ann")
    (tmp_path / "a.log").write_text(
        f'/data/ann/site-packages/rknn/api.py:5: old\nFile "/home/ann/x.py", {tmp_path}/y, Conv:/m/home/ann/Conv'
    )
    assert plain_log(tmp_path / "a.log") == 'site-packages/rknn/api.py:5: old\nFile "~/x.py", y, Conv:/m/home/ann/Conv'


@settings(max_examples=100 * FUZZ)
@given(st.integers(0, len(TABLE)), st.integers(0, 30), st.text(max_size=20))
def test_a_damaged_log_is_read_as_far_as_it_goes(position, length, noise):
    log = TABLE[:position] + noise + TABLE[position + length :]
    assert {layer.device for layer in layers(log)} <= {"NPU", "CPU", "GPU"}
    assert len(cause_of(noise)) <= len(noise)
    assert (last_error(log) or "") in log
