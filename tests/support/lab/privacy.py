"""What a simulated machine has to give away."""

from tests.support.lab.driver import gpu_serial, gpu_uuid
from tests.support.lab.system import HOST_NAME


def assert_anonymous(text, machine, *secrets):
    private = [HOST_NAME, "marigold", *secrets]
    for index in range(len(machine.gpus)):
        # A UUID's first group is enough to select the GPU, so it is enough to recognise it.
        private += [gpu_serial(index), *(gpu_uuid(index, kind).split("-")[1] for kind in ("GPU", "MIG"))]
    assert [word for word in private if word.lower() in text.lower()] == []
