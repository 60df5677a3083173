"""The GitHub Actions workflow."""

import json
import re
import shlex
from typing import Any

from zeromatrix.base.files import digest
from zeromatrix.base.secrets import VARIABLE
from zeromatrix.cells.project import SWAP_VARIABLE
from zeromatrix.ci.jobs import ACCEPT_LABEL, StackJob, requirement_files, upgraded_side
from zeromatrix.ci.provider import DEFAULT_MINUTES, Provider, python_for
from zeromatrix.matrix.schema import Workflow

UPLOAD = "actions/upload-artifact@v7"
CHECKOUT = {"uses": "actions/checkout@v5", "with": {"persist-credentials": False}}
WITH_PARENT = {**CHECKOUT, "with": {"persist-credentials": False, "fetch-depth": 2}}
NOT_A_FORK = (
    "(github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository)"
)
ON_MAIN = (
    "github.event_name == 'schedule' || "
    "(github.event_name == 'workflow_dispatch' && github.ref_name == github.event.repository.default_branch)"
)
EVENTS = ["opened", "synchronize", "reopened", "labeled", "unlabeled"]
IS_ACCEPTED = f"${{{{ contains(github.event.pull_request.labels.*.name, '{ACCEPT_LABEL}') }}}}"
PLAN = """\
options=()
if [ "$GITHUB_EVENT_NAME" = pull_request ]; then options+=(--changed-since HEAD^); fi
if [ "$FORK" = true ]; then options+=(--hosted-only); fi
{zeromatrix} ci --github-output "${{options[@]}}"
"""
# An environment belongs to one patch release of Python. A stack on 3.9 has another Python than zeromatrix.
PYTHON_VERSIONS = """\
versions=$({ python3 -V; python3.9 -V 2>/dev/null || true; } | cut -d' ' -f2 | paste -sd-)
echo "versions=$versions" >> "$GITHUB_OUTPUT"
"""
ISSUE = """\
title="Nightly zeromatrix run failed"
body="The nightly matrix failed: $GITHUB_SERVER_URL/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID"
first="map(select(.title == \\"$title\\"))[0].number // empty"
number=$(gh issue list --state open --search "in:title $title" --json number,title --jq "$first")
if [ -n "$number" ]; then
  gh issue comment "$number" --body "$body"
else
  gh issue create --title "$title" --body "$body"
fi
"""
# GitHub counts a skipped job as a success, so this holds each job's result to what the plan asked of it.
VERDICT = """\
python3 - <<'END'
import json, os, sys
needs, names = json.loads(os.environ["NEEDS"]), json.loads(os.environ["NAMES"])
plan = needs["plan"].get("outputs") or {}
planned = {"plan", "merge"} if plan.get("sessions") else {"plan"}
planned |= {names.get(name, name) for name in json.loads(plan.get("jobs") or "[]")}
planned |= {"upgrade-" + names.get(name, name) for name in json.loads(plan.get("upgrades") or "[]")}
results = {job: needs.get(job, {}).get("result", "missing") for job in sorted({*needs, *planned})}
bad = [job for job, result in results.items() if result != "success" and (job in planned or result != "skipped")]
sys.exit("; ".join(job + ": " + results[job] for job in bad) or 0)
END
"""

Step = dict[str, Any]


class GitHub(Provider):
    path = ".github/workflows/zeromatrix.yml"
    options = "--write"
    home = "$RUNNER_TEMP/zeromatrix"
    most_stacks = 252  # a run takes 256 jobs

    @property
    def install(self) -> Step:
        return _step("Install zeromatrix", "\n".join(self.installing), self.install_secrets)

    def advice(self) -> list[str]:
        return ["To gate pull requests, require the status check `zeromatrix verdict`.", *super().advice()]

    def document(self) -> dict[str, Any]:
        by_id: dict[str, StackJob] = {}
        for job in self.jobs:
            name = re.sub(r"\.", "_", job.name)
            by_id[f"{name}-{digest(job.name)[:4]}" if name in by_id else name] = job
        upgrades = {
            f"upgrade-{name}": self.upgrade(job) for name, job in by_id.items() if upgraded_side(self.project, job)
        }
        return {
            "name": "zeromatrix",
            "on": {
                "workflow_dispatch": {},
                "schedule": [{"cron": (self.project.matrix.file.ci or Workflow()).schedule}],
                # The plan applies the path filters: one here would leave `verdict` pending.
                "pull_request": {"types": EVENTS} if upgrades else {},
            },
            "concurrency": {"group": "${{ github.workflow }}-${{ github.ref }}", "cancel-in-progress": True},
            "permissions": {"contents": "read"},
            "defaults": {"run": {"shell": "bash"}},
            **({"env": {SWAP_VARIABLE: "1"}} if any(job.stack.ci.swap for job in self.jobs) else {}),
            "jobs": {
                "plan": self.plan(bool(upgrades)),
                **{name: self.stack(job) for name, job in by_id.items()},
                **upgrades,
                "merge": self.merge(list(by_id)),
                "verdict": _verdict(by_id, list(upgrades)),
                "publish": _publish(),
            },
        }

    def plan(self, upgrades: bool) -> dict[str, Any]:
        outputs = ["jobs", "sessions", "upgrades"] if upgrades else ["jobs", "sessions"]
        return {
            "runs-on": "ubuntu-latest",
            "outputs": {name: f"${{{{ steps.plan.outputs.{name} }}}}" for name in outputs},
            "steps": [
                WITH_PARENT,
                self.install,
                {
                    "name": "Choose the jobs",
                    "id": "plan",
                    "env": {"FORK": f"${{{{ !{NOT_A_FORK} }}}}"},
                    "run": PLAN.format(zeromatrix=self.zeromatrix),
                },
            ],
        }

    def _prepared(self, job: StackJob, checkout: Step) -> list[Step]:
        steps: list[Step] = []
        if setup := job.stack.ci.setup:
            steps.append({"name": "Set up", "run": "\n".join(setup) + "\n"})
        steps.append(checkout)
        if job.container:  # the checkout belongs to the runner's user, and the container runs as another
            trust = 'if command -v git; then git config --global --add safe.directory "$GITHUB_WORKSPACE"; fi\n'
            steps.append({"name": "Trust the checkout", "run": trust})
        elif not job.self_hosted:
            version = python_for(job)
            # The last one listed becomes python3, and zeromatrix needs 3.10.
            steps.append(
                {
                    "uses": "actions/setup-python@v6",
                    "with": {"python-version": "3.9\n3.11" if version == "3.9" else version},
                }
            )
        steps.append(self.install)
        if job.container or not job.self_hosted:  # a bare self-hosted runner keeps its cache folder
            files = ", ".join(map(_quoted, [self.matrix, *requirement_files(self.project, job)]))
            key = f"zeromatrix-{job.name}-${{{{ steps.python.outputs.versions }}}}-${{{{ hashFiles({files}) }}}}"
            steps.append({"name": "Name the Python", "id": "python", "run": PYTHON_VERSIONS})
            steps.append(
                {
                    "name": "Cache the environments",
                    "uses": "actions/cache@v5",
                    "with": {"path": "~/.cache/zeromatrix", "key": key},
                }
            )
        return steps

    def stack(self, job: StackJob) -> dict[str, Any]:
        upload = {"name": f"results-{job.name}", "path": f"{self.results}/runs", "overwrite": True}
        steps = [
            *self._prepared(job, CHECKOUT),
            _step("Run", self.run_command(job), self._secrets(job)),
            {"name": "Upload the results", "if": "always()", "uses": UPLOAD, "with": upload},
        ]
        return self._on_its_runner(job, job.name, "jobs", steps)

    def upgrade(self, job: StackJob) -> dict[str, Any]:
        """A pull request is checked out as a merge, whose first parent is the base branch."""
        sides = [f"HEAD^:{upgraded_side(self.project, job)}", str(job.stack.id)]
        judging = _step("Judge the upgrade", f"{self.zeromatrix} upgrade {shlex.join(sides)}", self._secrets(job))
        upload = {"name": f"upgrade-{job.name}", "path": f"{self.results}/upgrade*", "overwrite": True}
        steps = [
            *self._prepared(job, WITH_PARENT),
            {**judging, "continue-on-error": IS_ACCEPTED},
            {"name": "Upload the answer", "if": "always()", "uses": UPLOAD, "with": upload},
        ]
        return self._on_its_runner(job, f"upgrade {job.name}", "upgrades", steps)

    def _on_its_runner(self, job: StackJob, name: str, listed_in: str, steps: list[Step]) -> dict[str, Any]:
        chosen = f"contains(fromJSON(needs.plan.outputs.{listed_in}), '{job.name}')"
        return {
            "name": name,
            "needs": "plan",
            "if": f"{chosen} && {NOT_A_FORK}" if job.self_hosted else chosen,
            "runs-on": job.runs_on,
            **({"container": job.container} if job.container else {}),
            "timeout-minutes": job.stack.ci.timeout_minutes or DEFAULT_MINUTES,
            "steps": steps,
        }

    def _secrets(self, job: StackJob) -> list[str]:
        """The variables in the addresses that the job installs from."""
        tasks = [task for session in self.project.select(job.sessions) for task in self.project.tasks(session)]
        return sorted({name for task in tasks for address in task.addresses for name in VARIABLE.findall(address)})

    def _on_sessions(self, command: str) -> str:
        return f'read -ra sessions <<< "$SESSIONS"\n{self.zeromatrix} {command} "${{sessions[@]}}"\n'

    def merge(self, needs: list[str]) -> dict[str, Any]:
        runs, history = f"{self.results}/runs", "${{ runner.temp }}/history"
        cache = {"path": history, "key": "zeromatrix-history-${{ github.run_id }}-${{ github.run_attempt }}"}
        keep = (
            f'mkdir -p "$RUNNER_TEMP/history" {shlex.quote(runs)}\ncp -r {shlex.quote(runs)} "$RUNNER_TEMP/history/"\n'
        )
        always, on_main = "${{ !cancelled() }}", f"${{{{ !cancelled() && ({ON_MAIN}) }}}}"
        return {
            "needs": ["plan", *needs],
            "if": "${{ !cancelled() && needs.plan.result == 'success' && needs.plan.outputs.sessions != '' }}",
            "runs-on": "ubuntu-latest",
            "env": {"SESSIONS": "${{ needs.plan.outputs.sessions }}"},
            "outputs": {"page": "${{ steps.page.outcome }}"},
            "steps": [
                CHECKOUT,
                self.install,
                {
                    "uses": "actions/download-artifact@v8",
                    "with": {"pattern": "results-*", "path": runs, "merge-multiple": True},
                },
                {"uses": "actions/cache/restore@v5", "with": {**cache, "restore-keys": "zeromatrix-history-"}},
                {
                    "name": "Merge",
                    "run": self._on_sessions('report --history "$RUNNER_TEMP/history"'),
                },
                {
                    "name": "Check against the baseline",
                    "if": always,
                    "run": self._on_sessions("check"),
                },
                {
                    "name": "Upload the matrix",
                    "if": always,
                    "uses": UPLOAD,
                    "with": {"name": "matrix", "path": self.results, "overwrite": True},
                },
                {"name": "Add the runs to the history", "if": on_main, "run": keep},
                {"if": on_main, "uses": "actions/cache/save@v5", "with": cache},
                {
                    "id": "page",
                    "if": on_main,
                    "uses": "actions/upload-pages-artifact@v5",
                    "with": {"path": self.results},
                },
            ],
        }


def _step(name: str, command: str, secrets: list[str]) -> Step:
    variables = {secret: f"${{{{ secrets.{secret} }}}}" for secret in secrets}
    return {"name": name, "run": f"{command}\n", **({"env": variables} if variables else {})}


def _verdict(stacks: dict[str, StackJob], upgrades: list[str]) -> dict[str, Any]:
    """The one job for a branch's protection to require."""
    names = json.dumps({job.name: name for name, job in stacks.items()})
    variables = {"NEEDS": "${{ toJSON(needs) }}", "NAMES": names}
    return {
        "name": "zeromatrix verdict",
        "needs": ["plan", *stacks, *upgrades, "merge"],
        "if": "always()",
        "runs-on": "ubuntu-latest",
        "steps": [{"name": "Require every planned job", "env": variables, "run": VERDICT}],
    }


def _publish() -> dict[str, Any]:
    """Apart from the merge, so that no job with write access runs the repository's code."""
    return {
        "needs": "merge",
        "if": f"${{{{ !cancelled() && ({ON_MAIN}) }}}}",
        "runs-on": "ubuntu-latest",
        "permissions": {"pages": "write", "id-token": "write", "issues": "write"},
        "environment": {"name": "github-pages", "url": "${{ steps.deploy.outputs.page_url }}"},
        "steps": [
            {
                "name": "Open or update the nightly issue",
                "if": "github.event_name == 'schedule' && needs.merge.result != 'success'",
                "env": {"GH_TOKEN": "${{ github.token }}", "GH_REPO": "${{ github.repository }}"},
                "run": ISSUE,
            },
            {
                "name": "Publish the page",
                "id": "deploy",
                "if": "${{ !cancelled() && needs.merge.outputs.page == 'success' }}",
                "uses": "actions/deploy-pages@v5",
            },
        ],
    }


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
