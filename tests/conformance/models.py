"""Random models that use every key, in whole seconds so that they are full of ties."""

from random import Random

SECONDS = {"dist": "empirical", "samples": [0, 0, 1, 1, 2, 3]}
FEW = {"dist": "uniform", "min": 0, "max": 3}


def random_model(seed):
    """The keys of a model. Each model has its own liking for options, so some are nearly plain."""
    return _Chooser(seed).model()


class _Chooser:
    def __init__(self, seed):
        self.random = Random(seed)
        self.pick = self.random.choice
        self.liking = self.pick((0.1, 0.2, 0.35))

    def some(self, **options):
        """Some of the keys, each with one of its values."""
        chosen = (key for key in options if self.random.random() < self.liking)
        return {key: self.pick(options[key]) for key in chosen}

    def model(self):
        ports = {name: self.port() for name in "pqrs"}
        scheduled = [port for port in ports.values() if "period" in port]
        for port in scheduled[1:]:
            port["slots"] = scheduled[0]["slots"]
        # Inner runs take their ports in either order, and so can deadlock.
        workloads = {
            "x": self.workload("pq", {"inner": "rs", "leaf": "s"}),
            "y": self.workload("pqs", {"other": "p"}),
            "inner": self.workload("r", {"leaf": "s"}, arrives=False),
            "leaf": self.workload("s", {}, arrives=False),
            "other": self.workload("p", {}, arrives=False),
        }
        return {"ports": ports, "workloads": workloads}

    def port(self):
        port = {"slots": self.pick((1, 2, 2, 3))} | self.some(
            per_key=[1, 2],
            max_pending=[0, 1, 2],
            slowdown=[{1: 1, 2: 2}],
            rates=[
                [{"limit": 2, "per": 2, "reserve": 0.5}],
                [{"limit": 5, "per": 3, "unit": "tokens"}],
            ],
        )
        scaling = {"min": self.pick((0, 1)), "max": 3} | self.some(startup=[1, 2], idle=[1, 3])
        schedule = {"slots": self.pick(([2, 0, 1], [0, 3, 3])), "period": 6}
        return port | self.pick(({}, {}, {}, {}, {"autoscale": scaling}, schedule))

    def retry(self):
        return {"attempts": self.pick((2, 3)), "backoff": self.pick((0, 1, 2)), "jitter": 0.5}

    def workload(self, ports, inner, arrives=True):
        ops = {}
        for label in "abcde"[: self.random.randint(1, 5 if arrives else 2)]:
            earlier = [name for name in ops if len(name) == 1]
            op = ops[label] = self.op(ports, earlier, inner, arrives)
            if "count" not in op and self.some(fallback=[True]):
                op["fallback"] = f"{label}2"
                ops[f"{label}2"] = self.op(ports, earlier, inner, arrives) | {"always": False}
        undo = {"parallel": self.pick((True, False))} | self.some(timeout=[1, 2])
        keys = {"ops": ops} | self.some(
            window=[1, 2],
            deadline=[0, 2, 3, 5],
            abort_at=[SECONDS, 4],
            tenants=[{"t": 1, "u": {"share": 1, "keys": 2}}],
            undo=[undo, undo | {"retry": self.retry()}],
        )
        keys["on_fault"] = self.pick(("squash", "halt", "cancel", "suspend")[: 3 + arrives])
        if not arrives:
            return keys
        arrivals = self.pick(({"every": SECONDS}, {"concurrent": 2}, {"every": 1, "together": 2}))
        keys |= self.some(pause_for=[1, 2], on_pause=["abandon"], max_resumes=[0, 1])
        return keys | {"arrivals": arrivals | {"runs": self.pick((2, 3, 4))}}

    def op(self, ports, earlier, inner, may_pause):
        own = self.random.sample([*ports, "open"], self.pick((1, 1, 1, 2)))
        op = {"port": own, "duration": SECONDS} | self.some(
            fails=[0.3, 0.6],
            retry=[self.retry()],
            not_retried=[0.3],
            timeout=[1, 2, 4],
            max_wait=[0, 1, 2],
            priority=[-1, 1],
            spend=[{"tokens": 2}, {"tokens": FEW}],
            when=[0.5],
        )
        for key in ("deps", "deps", "after") if earlier else ():
            if self.pick((True, False)):
                op.setdefault(key, []).append(self.pick(earlier))
        op |= self.some(count=[FEW]) or self.some(always=[True])
        if "count" in op:
            op |= self.some(tolerant=[True])
        if self.some(batch=[True]):
            batch = {"size": self.pick((2, 3)), "max_wait": self.pick((0, 1)), "name": "all"}
            return op | {"port": ports[0], "batch": batch | self.some(per_item=[1])}
        effect = {"prepare": SECONDS, "commit": SECONDS, "compensate": SECONDS}
        failing = [effect | {"fails": stage, "chance": 0.5} for stage in ("commit", "compensate")]
        op |= self.some(
            slots=[2],
            pauses=[may_pause, False],
            effects=[[effect], [effect, effect], failing, [effect, effect | {"fails": "prepare"}]],
        )
        if self.pick((True, False, False)):
            op |= {"undo": SECONDS} | self.some(undo_fails=[0.5])
        runs = [name for name, needs in inner.items() if not set(needs) & set(own)]
        if runs and self.pick((True, False, False)):
            op |= {"run": self.pick(runs), "turns": FEW}
            op |= self.some(window=[2], ordered=[True], tolerant=[True])
        return op
