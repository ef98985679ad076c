#!/usr/bin/env bash
# A coordinator and three sites on this machine, with real TLS and real keys.
set -euo pipefail
rm -rf runs/demo-deploy
mkdir -p runs/demo-deploy
cd runs/demo-deploy
export no_proxy=127.0.0.1    # these sites need no proxy to reach their coordinator
trap 'kill $(jobs -p); wait' EXIT

python - <<'PYTHON'
from sklearn.datasets import load_breast_cancer

tumours = load_breast_cancer(as_frame=True)
table = tumours.data.assign(diagnosis=tumours.target_names[tumours.target])
for index, site in enumerate(["graz", "linz", "vienna"]):
    table[index::3].to_csv(f"{site}.csv", index=False)
PYTHON

fedapp init consortium --address "127.0.0.1:${PORT:-8443}" --site graz --site linz --site vienna
fedapp coordinator consortium 2>coordinator.log &
for site in graz linz vienna; do
  fedapp site "consortium/kits/$site.kit" --data "$site.csv" --label diagnosis \
    --allow-single-updates --folder "$site.site" 2>"$site.log" &
done
for _ in {1..60}; do
  grep -qE 'Sites can connect|fedapp:' coordinator.log && break
  sleep 1
done
cat coordinator.log
# The first run is masked. The second hands the weights from site to site, which each site has
# allowed with --allow-single-updates.
fedapp train consortium --label diagnosis --cycles 5 --out run
fedapp train consortium --label diagnosis --cycles 3 --strategy sequential --no-blend --out run-sequential
fedapp status consortium
echo "All of it is in $PWD"
