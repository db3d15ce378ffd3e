"""Made-up projects for the real ninja and dbt. Their steps sleep, so that no core binds."""

from random import Random


def write_ninja_project(folder, seed, libraries=8, seconds=0.5, pool=True):
    """Libraries with generated headers, some on top of others, and programs that link."""
    random = Random(seed)

    def build(statement, factor=1):
        nap = seconds * factor * random.lognormvariate(-0.32, 0.8)
        return f"build {statement}\n  nap = {nap:.3f}\n"

    top = "pool links\n  depth = 2\n"
    for rule in ("generate", "compile", "archive", "link"):
        top += f"rule {rule}\n  command = sleep $nap && touch $out\n"
    top += "  pool = links\n" if pool else ""
    for n in range(libraries):
        tool = f"| bin{random.randrange(n)}" if n and random.random() < 0.3 else ""
        text = f"dir = lib{n}\n" + build(f"$dir/api.h $dir/api.c: generate {tool}")
        text += "build $dir/headers: phony $dir/api.h\n"
        objects = [f"$dir/{k}.o" for k in range(random.randint(4, 22))]
        text += "".join(build(f"{name}: compile || $dir/headers") for name in objects)
        text += build("$dir/lib.a: archive " + " $\n    ".join(objects), 0.4)
        below = " ".join(f"lib{k}/lib.a" for k in random.sample(range(n), min(n, 2)))
        text += build(f"bin{n}: link $dir/lib.a {below}", 2)
        text += build(f"check{n}: link $dir/lib.a", 2)
        (folder / f"lib{n}.ninja").write_text(text)
        top += f"subninja lib{n}.ninja\n"
    (folder / "build.ninja").write_text(top)


def write_dbt_project(folder, seed, width=8, layers=4, seconds=6.0):
    """Layers of models on DuckDB. Some are ephemeral, and some have a test."""
    random = Random(seed)
    (folder / "models").mkdir()
    (folder / "tests").mkdir()
    (folder / "dbt_project.yml").write_text(
        "name: shop\nprofile: shop\nflags: {send_anonymous_usage_stats: false}\n"
    )
    (folder / "profiles.yml").write_text(
        "shop: {target: dev, outputs: {dev: {type: duckdb, path: shop.duckdb,"
        " settings: {threads: 1}}}}\n"
    )

    def nap(factor=1):
        return f"sleep_ms({round(1000 * seconds * factor * random.lognormvariate(-0.18, 0.6))})"

    def refs(names):
        return "".join(f"-- depends_on: {{{{ ref('{name}') }}}}\n" for name in names)

    earlier = []
    for layer in range(layers):
        names = [f"{random.choice('abcdefgh')}_{layer}_{n}" for n in range(width)]
        for name in names:
            parents = random.sample(earlier, random.randint(1, 2)) if earlier else []
            ephemeral = 0 < layer < layers - 1 and random.random() < 0.2
            (folder / "models" / f"{name}.sql").write_text(
                f"{{{{ config(materialized='{'ephemeral' if ephemeral else 'table'}') }}}}\n"
                f"{refs(parents)}select {1 if ephemeral else nap()}::int as n\n"
            )
            if not ephemeral and random.random() < 0.4:
                tested = [name, *random.sample(earlier, bool(earlier) and random.random() < 0.4)]
                (folder / "tests" / f"check_{name}.sql").write_text(
                    f"{refs(tested)}select 1 as n where {nap(0.5)} is not null\n"
                )
        earlier += names
