import pytest
from accelerate import Accelerator
from accelerate.state import AcceleratorState


@pytest.fixture
def accelerator():
    yield Accelerator(cpu=True)
    # Accelerate keeps its first choice of device for the whole process.
    AcceleratorState._reset_state(reset_partial_state=True)
