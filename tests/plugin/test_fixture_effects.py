"""The ranks see what a fixture in the pytest process does, or the test says that they did not."""

import textwrap

import pytest

LIBRARY = """
FLAG, _hidden, CONFIG, _cache, MISSING = False, False, {}, {}, object()
class Policy:
    NOTHING = object()
    def __init__(self): self.level = 1
DEFAULT = Policy()
def enable():
    global _hidden
    _hidden = True
def build():
    return _cache.setdefault("model", [1, 2])
def __getattr__(name):
    if name != "Lazy": raise AttributeError(name)
    return globals().setdefault(name, list)
def is_missing(value=MISSING): return value is MISSING
"""
HEADER = """
import contextlib, math, unittest, numpy as np, library
from unittest import mock
pytestmark = pytest.mark.ranks(2)
LOG, TARGET = [], "math.e"
class Registry: items, count = [], 0
def register(item): Registry.items.append(item)
@contextlib.contextmanager
def setting(put, during, after):
    put(during); yield; put(after)
"""


@pytest.fixture
def run(verdicts, pytester):
    pytester.makepyfile(library=LIBRARY)
    return lambda source: verdicts(HEADER + textwrap.dedent(source))


def using_each(fixtures):
    """A fixture with each body, and a test that takes it."""
    return "".join(
        f"@pytest.fixture\ndef f{index}(request):\n{textwrap.indent(body, '    ')}\n"
        f"def test_{index}(f{index}): pass\n"
        for index, body in enumerate(fixtures)
    )


EFFECTS = {
    "with setting(torch.set_default_dtype, torch.float64, torch.float32): yield": "default dtype",
    "with torch.no_grad(): yield": "grad mode",
    "with torch.inference_mode(): yield 1": "grad mode",
    "with torch.autocast('cpu'): yield": "autocast on cpu",
    "with torch.device('meta'): yield": "default device",
    "with setting(torch.use_deterministic_algorithms, True, False): yield": "deterministic",
    "with setting(torch.set_float32_matmul_precision, 'high', 'highest'): yield": "precision",
    "with torch._dynamo.config.patch(verbose=True): yield": "torch._dynamo.config",
    "with torch.nn.modules.module.register_module_forward_hook(print): yield": "module hooks",
    "with np.errstate(divide='raise'): yield": "NumPy",
    "torch.manual_seed(5)": "seed",
    "with mock.patch('math.tau', 0): yield": "math.tau",
    "with mock.patch(TARGET, 0): yield": "math.e",
    "with mock.patch.object(torch.nn.Linear, 'forward'): yield": "Linear.forward",
    "with mock.patch.dict(library.CONFIG, a=1): yield": "library.CONFIG",
    "with mock.patch.dict(sys.modules, fake=mock.Mock()): import fake; yield": "sys.modules",
    "with pytest.MonkeyPatch.context() as p: p.setattr(torch, 'pi', 3); yield": "torch.pi",
    "import json; old = json.loads; json.loads = None; yield; json.loads = old": "json.loads",
    "library.FLAG = True; return 1": "library.FLAG",
    "library.enable()": "library._hidden",
    "library.DEFAULT.level += 1": "library.DEFAULT",
    "Registry.items.append(1)": "Registry.items",
    "Registry.count += 1": "Registry.count",
    "register(1); return 1": "Registry.items",
    "LOG.append(1)": "test_it.LOG",
    "global math; old = math; del math; yield; math = old": "test_it.math",
}


def test_an_effect_that_the_ranks_miss_is_named(run):
    found = run(using_each(EFFECTS))
    for index, (body, what) in enumerate(EFFECTS.items()):
        verdict = found[f"test_{index}"]
        assert (verdict.worst, len(verdict.warnings)) == ("passed", 1), (body, verdict)
        for words in (f"the fixture 'f{index}'", what, "@harness.on_ranks"):
            assert words in verdict.warnings[0]


ORDINARY = [
    "torch.manual_seed(0); return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())",
    "return torch.optim.AdamW(torch.nn.Linear(2, 2).parameters())",
    "o = torch.optim.SGD([torch.ones(1)]); return torch.optim.lr_scheduler.StepLR(o, 1)",
    "return torch.compile(lambda x: x + 1, backend='eager')(torch.ones(1))",
    "with torch.no_grad(): value = torch.ones(1)\nyield value",
    "with mock.patch('math.tau', 0): value = math.tau\nreturn value",
    "with mock.patch.dict(os.environ, MIRRORED='1'): yield",
    "sys.path.append('mirrored'); yield; sys.path.pop()",
    "import tempfile\nwith tempfile.TemporaryDirectory() as folder: yield folder",
    "import logging; logging.getLogger('mine').info('set up'); print(LOG, file=sys.stderr)",
    "import xml.dom.pulldom",
    "return library.build()",
    "from library import Lazy; return Lazy()",
    "return np.random.default_rng(0).normal(size=(2, 3)).T",
    "global SENT; SENT = 1",
]


def test_ordinary_fixtures_give_no_warning(run):
    found = run(using_each(ORDINARY))
    for index, body in enumerate(ORDINARY):
        verdict = found[f"test_{index}"]
        assert (verdict.worst, verdict.warnings) == ("passed", []), (body, verdict.text)


def check(found, count):
    """A test named test_warns_WORD must warn with that word, and any other must not warn."""
    assert len(found) == count
    for name, verdict in found.items():
        assert verdict.worst == "passed", (name, verdict.text)
        if word := name.partition("test_warns_")[2].partition("[")[0].rstrip("0123456789"):
            assert any(word in message for message in verdict.warnings), (name, verdict.warnings)
            assert all("@harness.on_ranks" in message for message in verdict.warnings)
        else:
            assert verdict.warnings == [], name


def test_effects_by_other_routes_and_both_ways_out(run):
    source = """
        @pytest.fixture(scope="class")
        def wide():
            with mock.patch("math.tau", 0): yield
        class TestWide:
            def test_warns_tau1(self, wide): pass
            def test_warns_tau2(self, wide): pass
        class TestXunit:
            @classmethod
            def setup_class(cls): library.FLAG = True
            def test_warns_setup_class(self): pass
        class Case(unittest.TestCase):
            @classmethod
            def setUpClass(cls):
                patch = mock.patch("math.tau", 0); patch.start(); cls.addClassCleanup(patch.stop)
            def test_warns_setUpClass(self): pass
        class Settled(unittest.TestCase):
            @classmethod
            @harness.on_driver
            def setUpClass(cls): library.FLAG = 2
            def test_chosen(self): pass
        class Overriding(unittest.TestCase):
            def run(self, result=None):
                with torch.no_grad(): return super().run(result)
            def test_warns_run(self): pass

        @pytest.fixture
        def config(): return library.CONFIG
        @pytest.fixture
        def debug(config): config["debug"] = True
        def test_warns_CONFIG(debug): pass
        class TestLater:
            def test_warns_tau3(self, request): request.getfixturevalue("wide")
            def test_warns_tau4(self): pass

        @pytest.fixture
        @harness.on_driver
        def here(): LOG.append("here")
        @pytest.fixture
        @harness.on_ranks
        def there():
            with mock.patch("math.tau", 0): yield
        def test_chosen(here, there): assert (LOG, math.tau) == ([], 0)
    """
    check(run(source), 10)


def test_a_change_to_a_copy_that_someone_may_read(run):
    source = """
        @pytest.fixture
        def checked(): items = []; yield items; assert not items
        def test_warns_teardown1(checked, world): world.rank and checked.append(1)
        def test_only_reads(checked): assert checked == []

        @pytest.fixture
        def by_finalizer(request):
            total = torch.ones(1); request.addfinalizer(lambda: print(total)); return {"x": total}
        def test_warns_teardown2(by_finalizer): dist.all_reduce(by_finalizer["x"])

        @pytest.fixture
        def factory():
            count = 0
            def make(): nonlocal count; count += 1
            yield make
            assert count == 0
        def test_warns_teardown3(factory): factory()

        class Recorder(list):
            def __enter__(self): return self
            def __exit__(self, *_): assert not self
        @pytest.fixture
        def entered():
            with Recorder() as recorder: yield recorder
        def test_warns_teardown4(entered): entered.append(1)

        @pytest.fixture
        def reads_global(): yield; assert not LOG
        def test_warns_LOG(reads_global): LOG.append(1)
        class Case(unittest.TestCase):
            @classmethod
            def tearDownClass(cls): assert not getattr(cls, "seen", None)
            def test_warns_seen(self): type(self).seen = True

        @pytest.fixture
        def config(): return library.CONFIG
        def test_warns_CONFIG(config): config["a"] = 1
        def test_reads_the_library(config): assert config == {}

        def train(model):
            model(torch.ones(2)).sum().backward(); torch.optim.SGD(model.parameters()).step()
        @pytest.fixture
        def model(): return torch.nn.Linear(2, 2)
        @pytest.fixture
        def yielded(tmp_path):
            model = torch.nn.Linear(2, 2); yield model; del model; tmp_path.rmdir()
        def test_trains(model, yielded): train(model); train(yielded)

        class TestWide:
            @pytest.fixture(scope="class")
            @staticmethod
            def shared(): return {"items": [], "model": torch.nn.Linear(2, 2)}
            @pytest.fixture(scope="class")
            @staticmethod
            def optimizer(world, shared): return torch.optim.SGD(shared["model"].parameters())
            def test_trains(self, shared, optimizer): train(shared["model"])
            def test_trains_too(self, shared): train(shared["model"])
            def test_warns_optimizer(self, shared, optimizer): train(shared["model"])
            @pytest.mark.ranks(2, 1)
            def test_appends(self, shared): shared["items"].append(1)
            def test_warns_test_appends(self, shared): assert not shared["items"]
        class TestAttributes:
            @classmethod
            def setup_class(cls): cls.items, cls.other = [], 1
            def test_appends(self): self.items.append(1)
            def test_reads_another(self): assert self.other
            def test_warns_items(self): assert not self.items
    """
    check(run(source), 19)


def test_values_arrive_whole_or_the_test_warns(run):
    source = """
        import dataclasses
        OWN, WEIGHTS = object(), torch.randn(3)
        @pytest.fixture
        def base(): return np.arange(6)
        @pytest.fixture
        def strided(base): return base[::2]
        def test_strided(base, strided):
            assert strided.strides == (16,)
            base[2] = 9
            assert strided.tolist() == [0, 9, 4]

        @pytest.mark.parametrize("got", [[OWN, library.MISSING, library.Policy.NOTHING]])
        @pytest.mark.parametrize("other", [dataclasses.MISSING])
        def test_sentinels(got, other):
            assert got[0] is OWN and library.is_missing(got[1]) and got[2] is library.Policy.NOTHING
            assert other is dataclasses.MISSING
        @given(st.sampled_from([OWN]))
        def test_drawn_sentinel(got): assert got is OWN
        @pytest.mark.parametrize("got", [WEIGHTS])
        def test_own_global(got): assert got is WEIGHTS
        @pytest.fixture
        def policy(): return library.DEFAULT
        def test_warns_DEFAULT(policy): assert policy is not library.DEFAULT

        @pytest.fixture
        def computed(): return torch.ones(1, requires_grad=True) * 2
        def test_warns_graph(computed): computed.backward()
        def test_only_compares(computed): harness.assert_matches(computed, torch.tensor([2.0]))
        @pytest.fixture
        def hooked():
            model = torch.nn.Linear(1, 1); model.weight.register_hook(print); return model
        def test_warns_hooks(hooked): pass
        class Forgetful:
            def __init__(self): self.kept, self.dropped, self._cache = 1, 2, 3
            def __getstate__(self): return {"kept": self.kept}
        class Careful(Forgetful):
            def __setstate__(self, state): self.__init__()
        @pytest.mark.parametrize("value", [Forgetful()])
        def test_warns_dropped(value): pass
        @pytest.mark.parametrize("value", [Careful()])
        def test_restores_itself(value): pass
        def test_warns_getfixturevalue(base, request): request.getfixturevalue("strided")
    """
    check(run(source), 11)


def test_nothing_that_was_sent_stays_on_warm_ranks(run):
    source = """
        KEPT = "original"
        @pytest.fixture
        def temporary():
            global ADDED, KEPT
            ADDED = KEPT = "sent"; yield; del ADDED; KEPT = "original"
        def test_first(temporary, world):
            assert ADDED == KEPT == "sent"
            LOG.append(os.getpid())
        def test_next():
            assert LOG == [os.getpid()] and "ADDED" not in globals() and KEPT == "original"
        class TestTeardown:
            @classmethod
            def setup_class(cls): cls.setting = 1
            @pytest.fixture(scope="class")
            @classmethod
            def wide(cls, world): yield; assert cls.setting == 1
            def test_a_wide_teardown_still_has_them(self, wide): pass
    """
    check(run(source), 3)


def test_the_warning_can_be_made_an_error(suite):
    source = """
        @pytest.fixture
        def frozen():
            with torch.no_grad(): yield
        @pytest.mark.ranks(2)
        def test_a(frozen): pass
        @pytest.mark.ranks(2)
        def test_b(): pass
    """
    result = suite(source, "-W", "error::harness.HarnessWarning")
    result.assert_outcomes(passed=2, errors=1)
    result.stdout.fnmatch_lines(["E*HarnessWarning: the fixture 'frozen' changed torch's grad*"])


def test_an_effect_at_the_far_end_of_a_large_value(verdicts):
    found = verdicts("""
        RECORDS = [{"label": 0} for _ in range(30_000)]

        @pytest.fixture
        def relabelled():
            RECORDS[-1]["label"] = 1

        @pytest.fixture
        def read():
            return RECORDS[-1]["label"]

        @pytest.mark.ranks(2)
        def test_changed(relabelled): pass

        @pytest.mark.ranks(2)
        def test_only_read(read): pass
    """)
    assert "changed test_it.RECORDS" in found["test_changed"].warnings[0]
    assert not found["test_only_read"].warnings
