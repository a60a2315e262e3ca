"""sacctmgr against a real controller."""

import json
import os
import pwd
from pathlib import Path

import pytest

import atf

ME = pwd.getpwuid(os.getuid()).pw_name
LAB = """add qos high Priority=10 Flags=NoDecay,DenyOnLimit MaxTRESPU=gres/gpu:a100=1.5,mem=2G MaxJobs=3 GraceTime=90
add qos top Preempt=high PreemptMode=requeue UsageFactor=0.5 Description="Ada's: own"
add account Science Description='Hard Sums' Fairshare=50 MaxWall=1-0 GrpCPUs=8 MaxTRES=cpu=4,node=1
create account name=physics,art parent=science
add user ada,bob account=physics
add user ada account=art partition=gpu MaxTRES=cpu=2
modify user name=ada set qos+=high where acct=physics
modify user bob set AdminLevel=Operator WCKeys=x,y
add coordinator account=science names=ada
"""


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_config_parameter("ClusterName", "tux")
    atf.require_config_parameter("Licenses", "cad:2")
    atf.require_slurm_running()
    Path(atf.module_tmp_path / "lab").write_text(LAB)
    assert sacctmgr(f"-iQ < {atf.module_tmp_path}/lab") == ""


def sacctmgr(arguments):
    return atf.run_command_output(f"sacctmgr {arguments}", fatal=True)


def listed(arguments):
    return sacctmgr(f"-nP show {arguments}").splitlines()


def test_a_tree_shows_what_is_inherited():
    assert listed("assoc tree format=acct,user,part,share,grptres,maxtres,maxwall,qos") == [
        "root|||1||||normal",
        " root|root||1||||normal",
        " science|||50|cpu=8|cpu=4,node=1|1-00:00:00|normal",
        "  art|||1||cpu=4,node=1|1-00:00:00|normal",
        "   art|ada|gpu|1||cpu=2,node=1|1-00:00:00|normal",
        "  physics|||1||cpu=4,node=1|1-00:00:00|normal",
        "   physics|ada||1||cpu=4,node=1|1-00:00:00|high,normal",
        "   physics|bob||1||cpu=4,node=1|1-00:00:00|normal",
    ]


@pytest.mark.parametrize(
    ("arguments", "lines"),
    [
        (
            "assoc user=ada woplimits format=maxtres,qos,lineage",
            ["cpu=2||/science/art/0-ada/gpu/", "|+high|/science/physics/0-ada/"],
        ),
        ("assoc user=ada onlydefaults withrawqos format=account,qos", ["physics|+high,normal"]),
        (
            "assoc account=science withsubaccounts user= format=account,parentname",
            ["science|root", "art|science", "physics|science"],
        ),
        ("assoc where qos=high format=user", ["ada"]),
        ("assoc fairshare=50 wolimits", ["tux|science||"]),
        ("account science,art withcoord", ["art|art|science|ada", "science|hard sums|science|ada"]),
        ("user adminlevel=operator", ["bob|physics|Operator"]),
        ("user account=art withcoord", ["ada|physics|None|art,physics,science"]),
        (
            "qos high format=name,flags,maxtrespu,maxjobspu,grace",
            ["high|DenyOnLimit,NoDecay|gres/gpu:a100=1.5,mem=2G|3|00:01:30"],
        ),
        ("tres type=license format=type,name", ["license|cad"]),
        ("cluster withfed wolimits format=cluster,federation,fedstate,id", ["tux||NA|0"]),
        ("problem account=art user=bob", ["||bob|User does not have a uid"]),
        ("wckey", ["x|tux|bob", "y|tux|bob"]),
        ("cluster format=cluster,nodecount,qos", ["tux|1|normal"]),
    ],
)
def test_listings(arguments, lines):
    assert listed(arguments) == lines


def test_columns():
    assert sacctmgr("list account science format=name%-9,descr%6").splitlines() == [
        "Account    Descr ",
        "--------- ------ ",
        "science   hard + ",
    ]
    assert sacctmgr("-p list qos top format=name,preempt") == "Name|Preempt|\ntop|high|\n"


def test_json():
    kinds = ("users ada withassoc", "qos high", "associations user=bob", "accounts art", "clusters", "wckeys x")
    user, qos, association, account, cluster, key = (
        json.loads(sacctmgr(f"--json show {kind}"))[kind.split()[0]][0] for kind in kinds
    )
    assert [each["account"] for each in user["associations"]] == ["art", "physics"]
    assert qos["limits"]["max"]["jobs"]["active_jobs"]["per"]["user"]["number"] == 3
    assert association["max"]["jobs"]["per"]["wall_clock"]["number"] == 1440
    assert (account["organization"], cluster["name"], key["user"]) == ("science", "tux", "bob")


def test_a_change_waits_for_a_yes():
    assert "Changes Discarded" in sacctmgr("add account asked < /dev/null")
    assert listed("account asked") == []
    atf.run_command("printf 'add account asked\\ny\\nexit\\nadd account never\\ny\\n' | sacctmgr", fatal=True)
    assert listed("account asked,never format=account") == ["asked"]
    sacctmgr("-i delete account asked")


def test_what_is_refused_changes_nothing():
    before = listed("assoc"), listed("qos")
    refusals = {
        "add account science": "Already existing account science on cluster tux",
        "add user cy account=nowhere": "No account nowhere on cluster tux",
        "add user cy account=physics defaultaccount=nowhere": "no account nowhere",
        "modify cluster tux set grpwall=5": "not a valid option for the root association",
        "modify qos high cluster=tux set priority=1": "only with RawUsage",
        "add account 'a|b'": "cannot be a name",
        "modify account science set parent=art": "art is a child of science",
        "modify account science set maxjobs=1 grptres=gpu=1": "no TRES known by type gpu",
        "modify account science set defaultqos=top": "access to their default qos",
        "modify user ada set fairshare=10 cluster=tux": "Unknown option: cluster=tux",
        "modify user nobody-at-all set maxjobs=1": "Nothing modified",
        "modify qos high set preempt=top": "loop",
        "delete account physics": "can not remove the default account",
        "delete user": "No conditions",
        "delete qos normal": "not allowed",
        "-r add qos more": "readonly",
        "show assoc format=colour": "Unknown field",
        "modify job set comment=all": "No conditions",
        "modify job jobid= set comment=all": "needs a value",
        "modify job jobid=999 set comment=none": "Nothing modified",
        "modify job jobid=1 set derivedexitcode=1:0": "Invalid value for DerivedExitCode",
        "show events": "not supported",
        "load /dev/null": "no Cluster line",
    }
    for arguments, message in refusals.items():
        result = atf.run_command(f"sacctmgr -i {arguments}")
        assert result["exit_code"] == 1 and message in result["stdout"] + result["stderr"], arguments
    assert (listed("assoc"), listed("qos")) == before


def test_this_cluster_can_be_added_and_a_misspelt_tres_is_pointed_out():
    sacctmgr("-i add cluster tux")
    assert "has no gres/gpus" in atf.run_command_error("sacctmgr -i modify qos top set GrpTRES=gres/gpus=1", fatal=True)
    sacctmgr("-i modify qos top set GrpTRES=gres/gpus=-1")
    assert listed("qos top format=grptres") == [""]


def test_a_dump_loads_back_and_outlives_the_controller():
    sacctmgr("dump tux")
    sacctmgr("-i modify account art set parent=root maxjobs=1")
    sacctmgr("-i load tux.cfg clean=account,qos,user")
    atf.kill_daemon()
    atf.start_daemons()
    sacctmgr("dump tux file=again")
    assert Path("again").read_text().lower() == Path("tux.cfg").read_text().lower()
    Path("more").write_text(
        "Cluster - far:MaxTRESPerJob=node=15\nAccount - cs:GrpNodes=2\n"
        "Parent - cs\nUser - cy:MaxTRESPerJob=node:2:MaxJobs=3\n"
    )
    sacctmgr("-i load file=more")
    assert listed("assoc cluster=far account=cs format=user,grptres,maxtres,maxjobs") == [
        "|node=2|node=15|",
        "cy||node=2|3",
    ]
    sacctmgr("-i delete cluster far")


COUNTS = "GrpJobs=1:GrpJobsAccrue=2:GrpSubmitJobs=3:GrpWall=40:MaxWallDurationPerJob=50:MinPrioThresh=6:Priority=7"
AMOUNTS = "GrpTRES GrpTRESMins GrpTRESRunMins MaxTRESMinsPerJob MaxTRESPerJob MaxTRESPerNode"
OF_ALL = ":".join([COUNTS, *(f"{key}=cpu=8,gres/gpu:a100=2" for key in AMOUNTS.split())])
OF_ASSOCIATIONS = f"{OF_ALL}:MaxJobs=1:MaxJobsAccrue=2:MaxSubmitJobs=3:DefaultQOS='wide':QOS='normal,wide'"
OF_OWNERS = ":".join(
    f"{key}Per{owner}={'cpu=4' if 'TRES' in key else 4}"
    for key in ("MaxJobs", "MaxJobsAccrue", "MaxSubmitJobs", "MaxTRES", "MaxTRESRunMins")
    for owner in ("Account", "User")
)
SLURM_DUMP = f"""\
# To edit this file start with a cluster line
QOS - 'wide':Description='Wide jobs':Flags='DenyOnLimit,NoDecay':GraceTime=60:LimitFactor=2.000000:{OF_ALL}:{OF_OWNERS}\
:MinTRESPerJob=cpu=1:Preempt='normal':PreemptMode='cluster':PreemptExemptTime=600:UsageFactor=1.000000\
:UsageThreshold=0.500000
Cluster - 'old':Classification='Capability':Fairshare=1:{OF_ASSOCIATIONS}
Parent - 'root'  # the top
Account - 'speech':Description='Bo's lab: #2':Organization='lc':Comment='Grant 7, until May':Fairshare=2147483647\
:{OF_ASSOCIATIONS}
Parent - 'speech'
User - 'bo':Partition='gpu':DefaultAccount='speech':DefaultWCKey='k':AdminLevel='Operator':Coordinator='speech'\
:WCKeys='k,l':Comment='Visitor':Fairshare=3:{OF_ASSOCIATIONS}  # left in 2025
"""


def test_every_field_of_slurm_s_own_dump_loads():
    Path("old.cfg").write_text(SLURM_DUMP)
    assert "Classification='Capability' has no effect" in atf.run_command_error("sacctmgr -i load old.cfg", fatal=True)
    wanted = ["|parent|Grant 7, until May|00:50:00", "bo|3|Visitor|00:50:00"]
    query = "assoc cluster=old account=speech format=user,share,comment,maxwall"
    assert listed(query) == wanted
    assert listed("account speech format=description") == ["bo's lab: #2"]
    assert listed("qos wide format=preemptexempttime") == ["00:10:00"]
    assert sacctmgr("-i load old.cfg") == "For cluster old\n Nothing new added.\n"
    assert listed("assoc comment='Grant 7, until May' format=account") == ["speech"]

    sacctmgr("dump old file=ours.cfg")
    sacctmgr("-i load ours.cfg clean")
    assert listed(query) == wanted
    for what in ("cluster old", "qos wide"):
        sacctmgr(f"-i delete {what}")


def test_an_open_quote_in_a_dump_names_its_line():
    Path("bad.cfg").write_text("Cluster - 'x'\nAccount - 'a':Description='no end\n")
    assert "bad.cfg:2: a quote is not closed" in atf.run_command_error("sacctmgr -i load bad.cfg", xfail=True)


def test_a_job_is_charged_to_its_account():
    sacctmgr(f"-i add user {ME} account=art qos=high")
    assert atf.run_command_output("srun -A art -t1 printenv SLURM_JOB_ACCOUNT SLURM_JOB_QOS") == "art\nhigh\n"


def test_the_record_of_a_finished_job_is_modified():
    job = atf.submit_job_sbatch("--wait --comment=old --wrap true", fatal=True)
    assert "Changes Discarded" in sacctmgr(f"modify job {job} set Comment=unasked < /dev/null")
    report = sacctmgr(f"-i modify job where JobID={job} set AdminComment='A b' DerivedExitCode=768 TRES=energy=7")
    assert report.startswith(f" Modified jobs...\n  {job} submitted at ")
    fields = "Comment,AdminComment,DerivedExitCode,ConsumedEnergyRaw,State"
    assert atf.run_command_output(f"sacct -XnP -j {job} -o {fields}") == "old|A b|3:0|7|COMPLETED\n"


def test_scontrol_shows_the_limits_with_their_usage():
    job = atf.submit_job_sbatch("-A ART -t 5 --wrap 'sleep 600'", fatal=True)
    atf.wait_for_job_state(job, "RUNNING", fatal=True)
    shown = atf.run_command_output("scontrol show assoc_mgr accounts=Science qos=high flags=assoc,qos", fatal=True)
    assert "User Records" not in shown and "Account=physics" not in shown
    assert "Account=science UserName= " in shown and "    GrpTRES=cpu=8(1),mem=N(" in shown
    assert f"    User Limits\n      {ME}({os.getuid()})\n        MaxJobsPU=3(1) " in shown
    assert "    GrpTRESRunMins=cpu=N(5)," in shown
    assert atf.run_command_output("sshare -hP -A science -o account,rawshares") == "science|50\n"
    atf.cancel_all_jobs()
