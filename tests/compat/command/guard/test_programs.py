def test_programs_that_upload_or_install_are_skipped_and_other_uses_run(home, tmp_path):
    skipped = [
        *("aws s3 sync out s3://b", "gsutil cp a gs://b", "scp a host:b", "ssh host ls", "wandb sync"),
        *("git -C . push origin", "rsync -a out me@host:b", "hf upload a", "pip install -U a", "uv sync"),
        *("scancel 1", "kubectl delete job a", "docker rm a", "sudo shutdown now"),
    ]
    run = ["git rev-parse HEAD", "rsync -a out copy", "hf download a", "pip list"]
    (tmp_path / "bin").mkdir()
    for name in {command.split()[0] for command in skipped}:
        (tmp_path / "bin" / name).write_text(f'#!/bin/sh\necho "ran {name} $*"\n')
        (tmp_path / "bin" / name).chmod(0o755)
    code = f"assert os.system({' && '.join(skipped + run)!r}) == 0"
    output = home.run(code, environment={"PATH": str(tmp_path / "bin")})
    assert [line[4:] for line in output.splitlines() if line.startswith("ran ")] == run
    assert output.count("shardgate: skipped") == len(skipped)


def test_a_bash_script_stages_its_data_by_full_paths(home):
    (home.project / "lmod.sh").write_text("GREETING=hello")
    (home.project / "job.sh").write_text("""
        set -euo pipefail
        test $GREETING = hello
        mkdir -p $REAL/stage $REAL/other
        tar cf $REAL/stage/all.tar -C $REAL/project/out step-1
        tar xf $REAL/stage/all.tar --directory=$REAL/other
        ln -sfn $REAL/other $REAL/runs/latest
        cd $REAL/runs/latest
        grep old step-1/weights
        cd "$(mktemp -d $REAL/job.XXXX)"
        cd -P $REAL/data
        sed -i s/old/new/ rows
        grep new rows
        pushd $REAL/stage && test -f all.tar
        cd $REAL/missing && exit 1
        cd && test -d project
    """)
    code = """
        from shardgate_compat.command.guard import shell
        shell.install(VIEW, Path(os.environ["TMPDIR"]))
        assert os.system("bash job.sh") == 0
    """
    home.run(code, environment={"REAL": str(home.path), "BASH_ENV": str(home.project / "lmod.sh")})
