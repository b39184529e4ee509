"""Reads the record that job_submit.lua leaves in a job's admin_comment."""

import re
from urllib.parse import unquote

from moorage.policies.cluster import Request, Share

# As in `moorage/1:urgent=300,continue=2,sif=%2Fa.sif`, beside whatever the site put there.
_RECORD = re.compile(r"(?:^| )moorage/1:(\S*)")
_SHARE = re.compile(r"(?:^|,)gpu=([0-9]{1,9}),shards=([0-9]{1,9}),role=(\w+)(?:,model=([^,]+))?")


def parse_request(admin_comment: str) -> Request:
    records = _RECORD.findall(admin_comment)
    values = dict(re.findall(r"(\w+)=(\d{1,9})\b", records[-1], re.ASCII)) if records else {}
    image = re.search(r"(?:^|,)sif=([^,]+)", records[-1]) if records else None
    return Request(
        image=unquote(image[1]).replace("\0", "") if image else "",
        urgent_s=int(values["urgent"]) if "urgent" in values else None,
        continuations=int(values.get("continue", 0)),
        share=parse_share(records[-1]) if records else None,
    )


def parse_share(record: str) -> Share | None:
    if found := _SHARE.search(record):
        return Share(int(found[1]) << 20, int(found[2]), found[3] == "infer", found[4])
    return None
