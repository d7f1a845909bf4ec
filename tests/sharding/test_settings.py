import pytest

from ascua.cli import parse_arguments
from ascua.server.engine.options import Options
from ascua.server.flags.engine import options_of
from ascua.sharding.cluster import Cluster, find_cluster
from ascua.sharding.rules import RULES

SLURM = {
    "SLURM_STEP_NODELIST": "gpu[07-09,12],big",
    "SLURM_STEP_NUM_TASKS": "5",
    "SLURM_STEP_NUM_NODES": "5",
    "SLURM_PROCID": "3",
    "SLURM_JOB_ID": "4097",
}
LWS = {"LWS_LEADER_ADDRESS": "kimi-0.kimi.default", "LWS_GROUP_SIZE": "2", "LWS_WORKER_INDEX": "1"}


@pytest.mark.parametrize(
    ("given", "variables", "cluster"),
    [
        ((None, None, None), {}, None),
        ((None, None, None), SLURM, Cluster("gpu07:61441", 5, 3)),
        ((None, None, None), {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "2"}, None),
        ((None, None, None), LWS, Cluster("kimi-0.kimi.default:29500", 2, 1)),
        (("[::1]:9", None, 0), LWS, Cluster("[::1]:9", 2, 0)),
        ((None, 1, None), SLURM, None),
    ],
)
def test_flags_override_launchers(given, variables, cluster):
    assert find_cluster(*given, variables) == cluster


@pytest.mark.parametrize(
    ("given", "variables", "message"),
    [
        ((None, None, None), SLURM | {"SLURM_STEP_NUM_TASKS": "40"}, "40 tasks on 5 nodes.*--ntasks-per-node=1"),
        ((None, None, None), LWS | {"LWS_WORKER_INDEX": ""}, "LWS_WORKER_INDEX must be a whole number"),
        ((None, 2, None), {}, "also needs --coordinator and --host-index"),
        (("leader", 2, 0), {}, "must be HOST:PORT"),
        (("leader:1", 2, 2), {}, "--host-index must be from 0 to 1"),
    ],
)
def test_a_cluster_that_makes_no_sense_is_refused(given, variables, message):
    with pytest.raises(ValueError, match=message):
        find_cluster(*given, variables)


def test_spellings_of_a_mesh():
    words = ["serve", "--mesh", " dp = 2", "--tensor-parallel-size", "4", "--ep-size", "8"]
    assert options_of(parse_arguments(words)).axes == Options(mesh={"dp": 2, "tp": 4, "ep": 8}).axes


@pytest.mark.parametrize("mesh", ["", "8", "tp=0", "sp=2", "tp=2,tp=2", "dp=100,tp=100"])
def test_a_bad_mesh_is_refused(mesh):
    with pytest.raises(ValueError, match="--mesh"):
        Options(mesh=mesh)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_rules_read_the_same_from_any_file_or_from_python(tmp_path, encoding):
    (path := tmp_path / "rules.toml").write_text('# déjà\nheads = []\nmlp_width = "tp"', encoding, newline="\r\n")
    want = RULES | {"heads": (), "mlp_width": ("tp",)}
    assert Options(sharding=path).sharding == Options(sharding={"heads": None, "mlp_width": ["tp"]}).sharding == want


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("head = []", "'head' is not a logical axis; they are heads, "),
        ('heads = "dp"', "heads may be split over tp"),
        ('experts = "tp"', "either dp and tp, or ep and etp"),
        ("\nheads = tp", "line 2"),
        ("#" * 70_000, "over the limit"),
    ],
    ids=range(5),
)
def test_bad_rules_are_named(tmp_path, text, message):
    (path := tmp_path / "rules.toml").write_text(text)
    with pytest.raises(ValueError, match=f"rules.toml: .*{message}"):
        Options(sharding=path)
