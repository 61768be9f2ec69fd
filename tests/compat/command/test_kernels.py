"""What a GPU's kernels do to the bits, imitated on a CPU: it raises no alarm, and hides no fault."""

from tests.compat.command.mistakes import ONE, RESUME
from tests.compat.command.running import alarms

START = "first_epoch = 0\n"
TF32 = "from tests.compat.checks.test_kernels import tf32\ntf32()\n"
ATOMICS = """
draw = torch.Generator().manual_seed(int.from_bytes(os.urandom(4), "big"))
for each in model.parameters():
    each.register_hook(lambda g: g * (1 + 2**-23 * torch.randint(2, g.shape, generator=draw)))
"""
LOADED = '    first_epoch = saved["epoch"] + 1\n'


def test_tf32_widens_the_tolerance(check_command):
    results = check_command(ONE, only=["gradients", "packing"], edits=[(START, TF32 + START)])
    assert not alarms(results)
    assert results["gradients"].impact is None
    assert 1e-3 < results["packing"].tolerance < 0.05


def test_resume_is_exact_only_where_the_kernels_are(check_command):
    def resume(*edits):
        return check_command(ONE, only=["resume"], edits=edits, **RESUME)["resume"]

    def loads(change):
        return LOADED, f"{LOADED}    optimizer.param_groups[0]['eps'] = {change}\n"

    passed = resume((START, ATOMICS + START))
    assert passed.status == "pass" and "not deterministic" in passed.notes[0]
    assert resume((START, ATOMICS + START), loads(1e-4)).cause == "values"
    assert resume(loads(1.001e-8)).cause == "values"
