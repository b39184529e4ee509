"""Reads the record that job_submit.lua leaves in a job's admin_comment."""

import re
from urllib.parse import unquote

from moorage.policies.cluster import Request

# As in `moorage/1:urgent=300,continue=2,sif=%2Fa.sif`, beside whatever the site put there.
_RECORD = re.compile(r"(?:^| )moorage/1:(\S*)")


def parse_request(admin_comment: str) -> Request:
    records = _RECORD.findall(admin_comment)
    values = dict(re.findall(r"(\w+)=(\d{1,9})\b", records[-1], re.ASCII)) if records else {}
    image = re.search(r"(?:^|,)sif=([^,]+)", records[-1]) if records else None
    return Request(
        image=unquote(image[1]).replace("\0", "") if image else "",
        urgent_s=int(values["urgent"]) if "urgent" in values else None,
        continuations=int(values.get("continue", 0)),
    )
