"""`jaxpg reproduce`, in a separate process with the compiler options that users have."""

import pandas as pd


def test_all_four_methods_learn_cartpole(python, run_command, tmp_path):
    args = "reproduce", "cartpole", "--seeds", 4, "--out", tmp_path
    process = python("-m", "jaxpg", *args, XLA_FLAGS="")
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    table = pd.read_csv(tmp_path / "Cartpole-rllab.csv", index_col="label")
    assert list(table.index) == ["REINFORCE", "GPOMDP", "SVRPG", "HAPG"] and "HAPG" in stdout
    assert (table["final return"] > 400).all() and (table["seeds"] == 4).all()
    assert (tmp_path / "Cartpole-rllab.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "Cartpole-rllab.pdf").read_bytes().startswith(b"%PDF")
    assert run_command("report", tmp_path, "--format", "csv").count("method=") == 4
