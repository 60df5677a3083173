"""The GitLab file, for a team's own .gitlab-ci.yml to include. It sets nothing global, and its names are prefixed."""

import shlex
from typing import Any

from zeromatrix.cells.project import SWAP_VARIABLE
from zeromatrix.ci.jobs import ACCEPT_LABEL, HOSTED, StackJob, upgraded_side
from zeromatrix.ci.provider import DEFAULT_MINUTES, Provider, python_for

BASE, PLAN, MERGE = ".zeromatrix", "zeromatrix:plan", "zeromatrix:merge"
IMAGE = "python:3.11"
BY_HAND_OR_NIGHTLY = '($CI_PIPELINE_SOURCE == "web" || $CI_PIPELINE_SOURCE == "schedule")'
MERGE_REQUEST = '$CI_PIPELINE_SOURCE == "merge_request_event"'
NEVER_FOR_A_FORK = {"if": "$CI_MERGE_REQUEST_SOURCE_PROJECT_ID != $CI_MERGE_REQUEST_PROJECT_ID", "when": "never"}
WITH_HISTORY = {"GIT_DEPTH": "0"}
CHOOSE = """\
set --
if [ -n "${{CI_MERGE_REQUEST_DIFF_BASE_SHA:-}}" ]; then set -- --changed-since "$CI_MERGE_REQUEST_DIFF_BASE_SHA"; fi
if [ "${{CI_MERGE_REQUEST_SOURCE_PROJECT_ID:-}}" != "${{CI_MERGE_REQUEST_PROJECT_ID:-}}" ]; then
  set -- "$@" --hosted-only
fi
{zeromatrix} ci --plan-file {plan} "$@"
"""
# GitLab settles which jobs a pipeline has before any runs, so one that the plan leaves out ends itself.
UNLESS_PLANNED = """\
planned=$(sed -n 's/^{listed_in}=//p' {plan})
case "$planned" in *{name}*) ;; *) echo "The plan leaves this job out."; exit 0 ;; esac
"""
UNLESS_ACCEPTED = f'case ",${{CI_MERGE_REQUEST_LABELS:-}}," in *,{ACCEPT_LABEL},*) ;; *) exit 1 ;; esac'
JUDGE = """\
sessions=$(sed -n 's/^sessions=//p' {plan})
if [ -z "$sessions" ]; then echo "The plan has no session."; {passed}; exit 0; fi
mkdir -p {history} {runs}
merged=0
{zeromatrix} report --history {history} $sessions || merged=$?
if [ "${{CI_COMMIT_BRANCH:-}}" = "$CI_DEFAULT_BRANCH" ]; then cp -r {runs} {history}/; fi
{zeromatrix} check $sessions
if [ "$merged" != 0 ]; then exit "$merged"; fi
{passed}
"""
# No job can see another's status, so each leaves a file once it has passed.
VERDICT = """\
test -f {passed}/merge || {{ echo "The plan or the merge did not pass."; exit 1; }}
for name in $(sed -n 's/^upgrades=//p' {plan} | tr -d '[]",'); do
  test -f {passed}/"upgrade-$name" || {{ echo "The upgrade of $name did not pass."; exit 1; }}
done
"""


def _fork_rules(job: StackJob) -> list[dict[str, str]]:
    return [NEVER_FOR_A_FORK] if job.self_hosted else []


class GitLab(Provider):
    path = ".gitlab/zeromatrix.yml"
    options = "--write --gitlab"
    # Beside the checkout, whose untracked files would count as its source under `swap`.
    home = "$CI_PROJECT_DIR.tmp/zeromatrix"
    most_stacks = 49  # a job can need 50 others

    @property
    def plan_file(self) -> str:
        return f"{self.results}/plan.txt"

    @property
    def passed_folder(self) -> str:
        return f"{self.results}/passed"

    def _mark_passed(self, name: str) -> str:
        return f"mkdir -p {shlex.quote(self.passed_folder)}; touch {shlex.quote(f'{self.passed_folder}/{name}')}"

    def advice(self) -> list[str]:
        lines = [f"Add `include: {self.path}` to .gitlab-ci.yml, and a pipeline schedule for the nightly."]
        needs = {job.name: options for job in self.jobs if (options := (job.container or {}).get("options"))}
        if needs:
            lines.append("GitLab takes no container options from a job, so put these into the runners' config.toml:")
        return [*lines, *(f"  {name}: {options}" for name, options in needs.items()), *super().advice()]

    def document(self) -> dict[str, Any]:
        swapping = any(job.stack.ci.swap for job in self.jobs)
        stacks = {f"zeromatrix:{job.name}": self._stack(job) for job in self.jobs}
        upgrades = {
            f"zeromatrix:upgrade:{job.name}": self._upgrade(job)
            for job in self.jobs
            if upgraded_side(self.project, job)
        }
        return {
            BASE: {
                "stage": "test",
                "interruptible": True,
                "inherit": {"default": ["tags"]},
                **({"variables": {SWAP_VARIABLE: "1"}} if swapping else {}),
            },
            PLAN: self._plan(),
            **stacks,
            **upgrades,
            MERGE: self._merge(list(stacks)),
            "zeromatrix:verdict": self._verdict(list(upgrades)),
            "zeromatrix:pages": self._pages(),
        }

    def _on_merge_requests(self) -> dict[str, Any]:
        paths = self.watched_paths()
        # In GitLab's patterns `**` crosses folders only before a slash.
        changes = {"changes": [f"{path}/*" if path.endswith("**") else path for path in paths]} if paths else {}
        return {"if": MERGE_REQUEST, **changes}

    def _rules(self, **more: str) -> list[dict[str, Any]]:
        """Whatever a merge request changes: one without a pipeline can't be merged where pipelines must succeed."""
        return [{"if": BY_HAND_OR_NIGHTLY, **more}, {"if": MERGE_REQUEST, **more}]

    def _plan(self) -> dict[str, Any]:
        return {
            "extends": BASE,
            "image": IMAGE,
            "needs": [],
            "rules": self._rules(),
            "variables": WITH_HISTORY,
            "script": [*self.installing, CHOOSE.format(zeromatrix=self.zeromatrix, plan=shlex.quote(self.plan_file))],
            "artifacts": {"paths": [self.plan_file]},
        }

    def _on_its_runner(self, job: StackJob, listed_in: str, commands: list[str], kept: list[str]) -> dict[str, Any]:
        tags = [label for label in job.runs_on if label != "self-hosted" and not HOSTED.fullmatch(label)]
        python = python_for(job)
        image = IMAGE if python == "3.9" else f"python:{python}"
        if job.container:
            image = job.container["image"]
        elif job.self_hosted:
            image = ""
        leave = UNLESS_PLANNED.format(
            listed_in=listed_in, plan=shlex.quote(self.plan_file), name=shlex.quote(f'"{job.name}"')
        )
        return {
            "extends": BASE,
            **({"image": {"name": image, "entrypoint": [""]}} if image else {}),
            **({"tags": tags} if tags else {}),
            "needs": [PLAN],
            "timeout": f"{job.stack.ci.timeout_minutes or DEFAULT_MINUTES} minutes",
            "script": [leave, *(job.stack.ci.setup or []), *self.installing, *commands],
            "artifacts": {"when": "always", "paths": kept},
        }

    def _stack(self, job: StackJob) -> dict[str, Any]:
        rules = [*_fork_rules(job), {"if": BY_HAND_OR_NIGHTLY}, self._on_merge_requests()]
        return {**self._on_its_runner(job, "jobs", [self.run_command(job)], [f"{self.results}/runs"]), "rules": rules}

    def _upgrade(self, job: StackJob) -> dict[str, Any]:
        old = f'"$CI_MERGE_REQUEST_DIFF_BASE_SHA":{shlex.quote(upgraded_side(self.project, job))}'
        command = f"{self.zeromatrix} upgrade {old} {shlex.quote(str(job.stack.id))} || {UNLESS_ACCEPTED}"
        rules = [*_fork_rules(job), self._on_merge_requests()]
        commands = [command, self._mark_passed(f"upgrade-{job.name}")]
        kept = [f"{self.results}/upgrade*", self.passed_folder]
        return {**self._on_its_runner(job, "upgrades", commands, kept), "rules": rules, "variables": WITH_HISTORY}

    def _merge(self, stacks: list[str]) -> dict[str, Any]:
        history = f"{self.results}/history"
        places = {"plan": self.plan_file, "history": history, "runs": f"{self.results}/runs"}
        quoted = {name: shlex.quote(path) for name, path in places.items()}
        judge = JUDGE.format(zeromatrix=self.zeromatrix, passed=self._mark_passed("merge"), **quoted)
        return {
            "extends": BASE,
            "image": IMAGE,
            "needs": [PLAN, *({"job": name, "optional": True} for name in stacks)],
            "rules": self._rules(when="always"),
            "cache": {"key": "zeromatrix-history", "paths": [history], "when": "always"},
            "script": [*self.installing, judge],
            "artifacts": {
                "when": "always",
                "paths": [self.results],
                "exclude": [f"{history}/**/*"],
                "reports": {"junit": f"{self.results}/junit.xml"},
            },
        }

    def _verdict(self, upgrades: list[str]) -> dict[str, Any]:
        """The last job. It passes only if the merge and each planned `upgrade` did."""
        return {
            "extends": BASE,
            "image": IMAGE,
            "needs": [MERGE, *({"job": name, "optional": True} for name in upgrades)],
            "rules": self._rules(when="always"),
            "variables": {"GIT_STRATEGY": "empty"},  # so that no file of an earlier pipeline is left
            "script": [VERDICT.format(passed=shlex.quote(self.passed_folder), plan=shlex.quote(self.plan_file))],
        }

    def _pages(self) -> dict[str, Any]:
        """The job that publishes the page. It runs only on request, as it replaces the project's one Pages site."""
        asked = '$ZEROMATRIX_PAGES == "true" && $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH'
        return {
            "extends": BASE,
            "image": IMAGE,
            "needs": [MERGE],
            "rules": [{"if": f"{asked} && {BY_HAND_OR_NIGHTLY}", "when": "always"}],
            "script": [f"test -f {shlex.quote(f'{self.results}/index.html')}"],
            "pages": {"publish": self.results},
            "artifacts": {"paths": [self.results]},
        }
