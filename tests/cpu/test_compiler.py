"""Finding a compiler, building for each processor, and which cached libraries may be loaded."""

import os
import stat
import subprocess
import sys

import numpy as np
import pytest
from checks import assert_follows_formulas
from cpus import needs_compiler
from samples import sample

import lowprec as lp
from lowprec import cpu
from lowprec.cpu.simd import compiler, libraries

SOURCE = 'extern "C" __attribute__((visibility("default"))) int answer() { return 42; }'


@pytest.fixture
def built(monkeypatch):
    """The targets that are compiled for, in turn."""
    targets, build = [], compiler.Compiler.build

    def noting(self, *arguments):
        targets.append(self.target.name)
        return build(self, *arguments)

    monkeypatch.setattr(compiler.Compiler, "build", noting)
    return targets


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LOWPREC_CACHE_DIR", str(tmp_path))
    return tmp_path / f"cpu-{os.getuid()}"


def works_on_numpy():
    x = sample()
    assert_follows_formulas(q := lp.quantize(x, "int4"), x)
    np.testing.assert_allclose(x @ q.T, x @ q.dequantize().T, atol=1e-3, rtol=1e-3)


def test_the_reference_can_be_chosen(kernel_patch, built):
    kernel_patch.setenv("LOWPREC_CPU_BACKEND", "numpy")
    kernel_patch.delattr(cpu.Launcher, "run")
    works_on_numpy()
    assert (cpu.backend_name(), built) == ("NumPy", [])


def test_an_unknown_backend_is_refused(kernel_patch):
    kernel_patch.setenv("LOWPREC_CPU_BACKEND", "nunpy")
    with pytest.raises(ValueError, match="LOWPREC_CPU_BACKEND is 'nunpy'"):
        lp.quantize(sample(), "int4")


@pytest.mark.parametrize(
    ("script", "reason"), [(None, "pip install ziglang"), ("echo broken >&2; exit 1", "broken")]
)
def test_all_works_without_a_compiler_that_does(kernel_patch, tmp_path, cache, script, reason):
    if script:
        (tmp_path / "c++").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "c++").chmod(0o700)
    kernel_patch.delenv("LOWPREC_CPU_BACKEND", raising=False)
    kernel_patch.setenv("PATH", str(tmp_path))
    kernel_patch.setitem(sys.modules, "ziglang", None)
    works_on_numpy()
    assert reason in cpu.why_not_compiled()


@needs_compiler
def test_a_library_that_does_not_compile_leaves_its_work_to_numpy(kernel_patch):
    kernel_patch.setattr("lowprec.cpu.simd.cpp.codec.ENCODING", "no_such_name;\n")
    with pytest.warns(cpu.SlowBackend, match="no_such_name"):
        works_on_numpy()


@needs_compiler
def test_only_instructions_that_the_processor_has_are_chosen(monkeypatch):
    first = compiler.targets_here()[0]
    for feature in first.features:
        with monkeypatch.context() as patch:
            patch.setitem(compiler.__cpu_features__, feature, False)
            assert feature not in compiler.find().target.features
    monkeypatch.setattr(compiler.platform, "machine", lambda: "riscv64")
    with pytest.raises(compiler.Unavailable, match="x86-64 or aarch64"):
        compiler.find()


@needs_compiler
def test_a_library_is_cached_for_its_instructions_alone(cache, built):
    targets, path = compiler.targets_here(), compiler.find().path
    for target in targets * 2:
        assert compiler.Compiler(path, target).load(SOURCE).answer() == 42
    assert built == [target.name for target in targets]
    assert len(list(cache.iterdir())) == len(targets)
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700


@needs_compiler
@pytest.mark.parametrize(
    ("outer", "inner", "owner", "is_private"),
    [
        (0o755, 0o700, None, True),
        (0o1777, 0o700, None, True),  # No one else may rename what is in a sticky folder.
        (0o700, 0o777, None, True),
        (0o777, 0o700, None, False),
        (0o775, 0o700, None, False),
        (0o755, 0o770, None, False),
        (0o755, 0o1777, None, False),
        (0o755, 0o700, 54321, False),
    ],
)
def test_which_folders_are_private(cache, monkeypatch, built, outer, inner, owner, is_private):
    compiler.find().load(SOURCE)
    # As if every folder above these two were open to all, and theirs to read.
    modes, real = {cache.parent.resolve(): outer, cache.resolve(): inner}, type(cache).stat

    def status(path, **options):
        found = list(real(path, **options))
        if stat.S_ISDIR(found[0]):
            found[0] = stat.S_IFDIR | modes.get(path, 0o755)
            found[4] = owner if owner and path.name == cache.name else found[4]
        return os.stat_result(found, {"st_mtime": real(path, **options).st_mtime})

    monkeypatch.setattr(type(cache), "stat", status)
    assert compiler.find().load(SOURCE).answer() == 42
    assert len(built) == (1 if is_private else 2)


@needs_compiler
def test_a_cache_that_is_damaged_or_cannot_be_written_is_done_without(cache, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(compiler.Compiler, "build", lambda *_: b"damaged")
        with pytest.raises(OSError):
            compiler.find().load(SOURCE)
    assert compiler.find().load(SOURCE).answer() == 42
    monkeypatch.setenv("LOWPREC_CACHE_DIR", str(next(cache.iterdir()) / "under a file"))
    assert compiler.find().load(SOURCE).answer() == 42


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("target", compiler.TARGETS, ids=lambda target: target.name)
def test_every_kind_of_library_compiles_for_each_processor(target):
    if not (own := compiler.find()._replace(target=target)).is_zig:
        pytest.skip("only zig compiles for other machines")
    int4, nvfp4, nf4, fp8 = (lp.Format.parse(n)._scheme for n in ("int4", "nvfp4", "nf4", "fp8"))
    kinds = [libraries.THREADS, libraries.CASTS, libraries.PRODUCTS, libraries.decoding(fp8)]
    kinds += [libraries.encoding(nvfp4, True), libraries.encoding(int4, False)]
    kinds += [libraries.searching(nf4)]
    kinds += [libraries.dots(each.element, 32, each is nvfp4) for each in (nvfp4, nf4, fp8)]
    kinds += [libraries.dots(int4.element, 128, is_in_integers) for is_in_integers in (False, True)]
    for library in kinds:
        assert own.build(library.source(), library.fuses)[:4] in (b"\x7fELF", b"\xcf\xfa\xed\xfe")


def test_importing_runs_no_compiler(tmp_path):
    environment = os.environ | {"LOWPREC_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", "import lowprec"], env=environment, check=True)
    assert not list(tmp_path.iterdir())
