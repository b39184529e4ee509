"""The files of a made-up /sys that describe NUMA nodes."""

NODES = "sys/devices/system/node"


def node(number, figures=(0, 0), cpus="", distances="", gb=64, access=0):
    folder = f"{NODES}/node{number}"
    return {
        f"{folder}/meminfo": f"Node {number} MemTotal: {gb << 20} kB\n",
        f"{folder}/cpulist": f"{cpus}\n",
        f"{folder}/distance": f"{distances}\n",
        f"{folder}/access{access}/initiators/read_latency": f"{figures[0]}\n",
        f"{folder}/access{access}/initiators/read_bandwidth": f"{figures[1]}\n",
    }


def kernel_tiers(*lists):
    folder = "sys/devices/virtual/memory_tiering"
    return {f"{folder}/memory_tier{4 + 9 * at}/nodelist": each for at, each in enumerate(lists)}
