"""Other people's figures, shown beside ours as `recorded`."""

import pandas as pd

from workbench.reports.plots.charts import grouped_bars
from workbench.reports.plots.theme import Plot

NETWORK_SOURCE = "Apache TVM's blog, 2018-10-03 (apache/tvm-site, 2018-10-03-auto-opt-all.md); batch 1, float32"
_NETWORKS = ("inceptionv3", "mobilenetv1", "mobilenetv2", "resnet18", "resnet50", "vgg16")
_MILLISECONDS = {
    "p20pro": (439.9, 41.1, 34.5, 76.5, 208.2, 480.6),
    "pixel2": (433.5, 39.5, 30.1, 61.1, 181.3, 391.1),
    "rk3399": (1285.9, 78.6, 66.7, 161.2, 403.8, 902.9),
    "rasp3b": (2070.4, 122.2, 103.7, 322.5, 725.8, 1759.6),
    "mali-t860": (783.1, 75.4, 70.8, 128.6, 352.9, 679.5),
    "1080ti": (5.8, 0.6, None, None, 2.7, 4.0),
    "titanx": (9.7, 1.0, None, None, 4.3, 6.4),
    "gfx900": (8.8, 1.0, None, None, 4.5, 5.9),
}
_SAME = {"mobilenet": "mobilenetv1", "mobilenet_v2": "mobilenetv2", "inception_v3": "inceptionv3"}

TEXTURE_SOURCE = "github.com/octoml/qualcomm; an Adreno GPU, float32"
_TEXTURE_GFLOPS = {"vgg16_3x3": (115.4, 116.9, 147.6), "mobilenetv1_1x1": (100.2, 89.2, 137.5)}
HIERARCHIES = ("shared_local", "texture_shared_local", "texture_local")


def network_plot(models: list[str]) -> Plot | None:
    times = pd.DataFrame(_MILLISECONDS).assign(workload=_NETWORKS).melt("workload", None, "target", "median_ms")
    wanted = times.workload.isin([_SAME.get(name, name.removesuffix("-torch")) for name in models])
    table = times[wanted].dropna().assign(evidence="recorded", source=NETWORK_SOURCE)
    return grouped_bars("TVM in 2018, on other devices", table, "workload", "target", "median_ms", "milliseconds")


def texture_table() -> pd.DataFrame:
    table = pd.DataFrame(_TEXTURE_GFLOPS).assign(hierarchy=HIERARCHIES).melt("hierarchy", None, "workload", "gflops")
    return table.assign(evidence="recorded", source=TEXTURE_SOURCE)
