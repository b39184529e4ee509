-- Checks Moorage's flags at submit, and records them where the user cannot edit them.
--
-- The site's job_submit.lua loads it with the line that `moorage config lua` prints. That wraps
-- the site's two functions, which run first. The site's rules come from
-- moorage_policy.lua in this folder, read once: nothing here does I/O under the controller's locks.

local OPTION = "^[A-Z_]*SLURM_SPANK_OPTION_moorage_([%w_]+)=(.*)$"
local RECORD = "moorage/%d+:%S*"
local RESERVATION_PREFIX = "moorage_"
local UNIT_S = { d = 86400, h = 3600, m = 60, s = 1 }
local MAX_URGENT_S = 365 * UNIT_S.d
local PYXIS = "SLURM_SPANK_OPTION_pyxis_container_[in]"
-- Fails the job unless the plugin on its node takes it off again (sif/script.c).
local GUARD_START = "#!/bin/sh\n# moorage: guard\n"
local GUARD_END = [[
echo "moorage: --sif needs the plugin, which node $SLURMD_NODENAME has not loaded; \
the script did not run. Tell the administrators" >&2
exit 125
# moorage: end of guard
]]
local MAX_PATH_BYTES = 1024
-- The signals that scancel knows by name and a program can catch.
local SIGNALS = { HUP = 1, INT = 2, QUIT = 3, USR1 = 10, USR2 = 12, ALRM = 14, TERM = 15,
                  URG = 23, XCPU = 24 }
local TIER_CLASSES = { latency = true, bandwidth = true, capacity = true, short = true }

local function load_policy()
    local folder = debug.getinfo(1, "S").source:match("^@(.*/)") or ""
    local ok, loaded = pcall(dofile, folder .. "moorage_policy.lua")
    if ok and type(loaded) == "table" and loaded.version == 1 then
        return loaded
    end
    slurm.log_error("moorage: cannot use moorage_policy.lua: %s", tostring(loaded))
    return nil
end

local policy = load_policy()

local function refuse(flag, value, reason)
    local shown = tostring(value):sub(1, 80):gsub("%c", "?")
    error({ message = string.format("moorage: --%s=%s: %s", flag, shown, reason) })
end

-- The same rules as parse_time_s in moorage/units.py.
local function parse_time_s(text)
    text = text:lower():match("^%s*(.-)%s*$")
    local seconds = 0
    local rest = text:gsub("([%d.]+)([dhms])", function(count, unit)
        if count:find("^%d+$") or count:find("^%d+%.%d+$") then
            seconds = seconds + tonumber(count) * UNIT_S[unit]
            return ""
        end
    end)
    if text ~= "" and rest == "" then
        return seconds
    end
    local days, clock = text:match("^(%d+)%-(.*)$")
    local counts = {}
    for count in ((clock or text) .. ":"):gmatch("([^:]*):") do
        if not count:find("^%d+$") or #counts == 3 then
            return nil
        end
        counts[#counts + 1] = tonumber(count)
    end
    local units = (days or #counts == 3) and { "h", "m", "s" } or { "m", "s" }
    seconds = tonumber(days or 0) * UNIT_S.d
    for index, count in ipairs(counts) do
        seconds = seconds + count * UNIT_S[units[index]]
    end
    return seconds
end

local function flags_of(job)
    local flags = {}
    -- Indexed from 0.
    for _, entry in pairs(job.spank_job_env or {}) do
        local name, value = entry:match(OPTION)
        if name then
            flags[(name:gsub("_", "-"))] = value
        end
    end
    return flags
end

-- Slurm marks an unset number with a value near the top of its type.
local function given(number, unset)
    return number ~= nil and number < unset and number or nil
end

local function most_nodes(job)
    local most = given(job.max_nodes, slurm.NO_VAL)
    return most ~= 0 and most or given(job.min_nodes, slurm.NO_VAL)
end

local function filled(text)
    return text ~= "" and text or nil
end

local function allows(listed, names, any_case)
    local known = {}
    for _, name in ipairs(listed) do
        known[any_case and name:lower() or name] = true
    end
    for name in ((names or "") .. ","):gmatch("([^,]*),") do
        if not known["*"] and not known[name] then
            return false
        end
    end
    return true
end

-- The same rules as policies/rights.py, by which the planner authorises again.
local function authorise(text, urgent_s, job)
    if not policy then
        refuse("urgent", text, "the site's rules cannot be read; tell the administrators")
    elseif policy.preemption == "off" then
        refuse("urgent", text, "urgent jobs are switched off at this site")
    end
    -- Slurm takes these in any case. It does not say here which QOS it will choose where the
    -- association has no default; that is most often "normal".
    local account, qos = (job.account or ""):lower(), (job.qos or "normal"):lower()
    local shortest_s, most
    for _, rule in ipairs(policy.urgent) do
        if allows(rule.users, job.user) and allows(rule.accounts, account, true)
            and allows(rule.qos, qos, true) and allows(rule.partitions, job.partition) then
            shortest_s = math.min(shortest_s or math.huge, rule.min_deadline_s)
            if urgent_s >= rule.min_deadline_s then
                most = math.max(most or 0, rule.max_nodes)
            end
        end
    end
    if not shortest_s then
        refuse("urgent", text, string.format(
            "user %s may not run urgent jobs with account %s, QOS %s and partition %s; "
            .. "name others, or ask the administrators",
            job.user or "?", filled(account) or "(none)", qos, job.partition or "(none)"))
    elseif not most then
        refuse("urgent", text, string.format(
            "the shortest deadline that you may ask for is %ds", math.ceil(shortest_s)))
    elseif (job.nodes or 1) > most then
        refuse("urgent", text, string.format(
            "%d nodes asked for; your urgent jobs may have at most %d", job.nodes, most))
    end
end

local function default_partition(partitions)
    for name, partition in pairs(partitions or {}) do
        if partition.flag_default == 1 then
            return name
        end
    end
end

local function check_urgent(text, job, partitions)
    local urgent_s = parse_time_s(text)
    if not urgent_s then
        refuse("urgent", text, "not a time; write 90s, 5m or 1:30:00")
    elseif urgent_s > MAX_URGENT_S then
        refuse("urgent", text, "longer than a year")
    elseif filled(job.array_inx) then
        refuse("urgent", text, "a job array cannot be urgent; submit its elements as jobs")
    elseif given(job.het_job_offset, slurm.NO_VAL) then
        refuse("urgent", text, "a heterogeneous job cannot be urgent")
    elseif filled(job.reservation) then
        refuse("urgent", text, "a job in a reservation cannot be urgent; drop --reservation")
    end
    urgent_s = math.floor(urgent_s)
    authorise(text, urgent_s, {
        user = job.user_name,
        account = job.account or job.default_account,
        qos = job.qos or job.default_qos,
        partition = job.partition or default_partition(partitions),
        nodes = most_nodes(job),
    })
    if policy.preemption == "observe" then
        slurm.log_user("%s", "moorage: this site only observes --urgent; the job queues as usual")
    end
    return urgent_s
end

local function check_signal(text, job)
    local name = text:upper():gsub("^B:", ""):gsub("^SIG", "")
    local known = SIGNALS[name]
    for _, number in pairs(SIGNALS) do
        known = known or name == tostring(number)
    end
    if not known then
        refuse("ckpt-signal", text, "not a signal to ask with; write USR1, USR2, TERM, INT, HUP, "
            .. "QUIT, ALRM, URG or XCPU, after B: for the batch shell")
    elseif text:upper():find("^B:") and not job.script then
        refuse("ckpt-signal", text, "B: means the batch shell, and only sbatch has one")
    elseif not text:upper():find("^B:") and job.script and not job.script:find("[si]run") then
        slurm.log_user("%s", "moorage: --ckpt-signal reaches only what srun starts; "
            .. "write B: before the signal to send it to the script")
    end
end

local function check_directory(text)
    if text == "" then
        refuse("ckpt-dir", text, "name a folder")
    elseif text:gsub("%%[jAa%%]", ""):find("%%") then
        refuse("ckpt-dir", text, "only %j, %A, %a and %% expand")
    end
end

local function check_continue(text, flags, job)
    local most = policy and policy.max_continue or 0
    if not text:find("^%d+$") then
        refuse("ckpt-continue", text, "not a count; write a whole number, such as 3")
    elseif not policy or policy.time_limit ~= "enforce" then
        refuse("ckpt-continue", text, "continuing past the time limit is off at this site")
    elseif tonumber(text) > most then
        refuse("ckpt-continue", text, string.format("this site allows at most %d", most))
    elseif not (flags["ckpt-dir"] or flags["ckpt-signal"] or flags["ckpt-command"]) then
        refuse("ckpt-continue", text,
            "say how the job saves, with --ckpt-dir, --ckpt-signal or --ckpt-command")
    elseif not job.script or job.requeue == 0 then
        refuse("ckpt-continue", text, "only an sbatch job without --no-requeue can be requeued")
    end
    return tonumber(text)
end

local function check_checkpoint_flags(flags, job)
    local directory, signal, command = flags["ckpt-dir"], flags["ckpt-signal"], flags["ckpt-command"]
    if directory then
        check_directory(directory)
    end
    if signal then
        check_signal(signal, job)
    end
    if command and not command:find("%S") then
        refuse("ckpt-command", command, "name a command")
    elseif command and signal then
        refuse("ckpt-command", command, "give either this or --ckpt-signal")
    end
    -- A job that checkpoints wants to come back, also where JobRequeue=0.
    if (directory or signal or command) and job.script and not given(job.requeue, slurm.NO_VAL16) then
        job.requeue = 1
    end
end

local function uses_pyxis(job)
    for _, entry in pairs(job.spank_job_env or {}) do
        if entry:match("^[^=]*"):find(PYXIS) then
            return true
        end
    end
    return false
end

local function check_binds(text)
    for bind in (text .. ","):gmatch("([^,]*),") do
        local options = bind:match("^[^:]+:[^:]*:(.*)$")
        if (":" .. bind .. ":"):find("::") or (options and options ~= "ro" and options ~= "rw") then
            refuse("sif-bind", text, "write SRC, SRC:DEST or SRC:DEST:ro, with commas between")
        end
    end
end

-- Burst buffer plugins read theirs after this, and only up to the first command.
local function directives(script)
    local found = {}
    for line in script:gmatch("[^\n]+") do
        if not line:find("^#") then
            break
        elseif line:find("^#%a") then
            found[#found + 1] = line .. "\n"
        end
    end
    return table.concat(found)
end

-- Whether the image is there and whole is for the node to say, with the user's rights.
local function check_image(image, job)
    if policy and policy.enabled == false then
        refuse("sif", image, "Moorage is switched off at this site")
    elseif image == "" then
        refuse("sif", image, "name an image")
    elseif image:find("://", 1, true) then
        refuse("sif", image, "not a file; fetch it first, with `apptainer pull`")
    elseif uses_pyxis(job) then
        refuse("sif", image, "give either this or pyxis's --container-image")
    elseif filled(job.container) then
        refuse("sif", image, "give either this or --container")
    end
    if not filled(job.script) then
        return
    end
    if ("\n" .. job.script):gsub("\n[ \t]*#[^\n]*", ""):find("%f[%w_-]srun%s") then
        slurm.log_user("%s", "moorage: --sif runs the whole script in the image, which has no "
            .. "srun; for a job of several steps, put --sif on each srun instead")
    end
    if job.script:sub(1, #GUARD_START) ~= GUARD_START then
        job.script = GUARD_START .. directives(job.script) .. GUARD_END .. job.script
    end
end

-- A hint for staging an urgent job's image, which may also stand on its script's first srun.
local function image_entry(image, job)
    image = image or (job.script or ""):match("%s%-%-sif[= ]([%w_./~+-]+)%s")
    if image and not image:find("^~?/") then
        image = filled(job.work_dir) and job.work_dir .. "/" .. image
    end
    if image and #image <= MAX_PATH_BYTES then
        return "sif=" .. image:gsub("[^%w_.~-]", function(character)
            return string.format("%%%02X", character:byte())
        end)
    end
end

local function leave_unsteered(feature)
    slurm.log_user("moorage: --mem-tier leaves your own choice of nodes alone; "
        .. "those that suit the class have the feature %s", feature)
end

-- Returns the record's entry, by which a change of the constraint is steered too.
local function require_feature(job, feature)
    local own = filled(job.features)
    if filled(job.prefer) or (own and own:find("[%[(*]")) then
        return leave_unsteered(feature)
    elseif not (own and ("&" .. own .. "&"):find("&" .. feature .. "&", 1, true)) then
        local wanted = own and own:find("|") and "(" .. own .. ")" or own
        job.features = wanted and wanted .. "&" .. feature or feature
    end
    return "features=" .. feature
end

-- Slurm refuses or holds a job whose `prefer` no node can ever meet, and Lua sees no nodes.
local function chooses_nodes(job)
    return job.prefer or filled(job.features) or filled(job.req_nodes) or filled(job.exc_nodes)
        or filled(job.reservation)
end

local function prefer_feature(job, feature)
    if chooses_nodes(job) then
        return leave_unsteered(feature)
    end
    slurm.log_user("moorage: --mem-tier prefers nodes with the feature %s; "
        .. "if they can never hold this job, add --prefer=''", feature)
    job.prefer = feature
    return "prefer=" .. feature
end

local function check_tier(text, job, partitions, is_urgent)
    local class, tiers = text:lower(), policy and policy.tiers
    if not TIER_CLASSES[class] then
        refuse("mem-tier", text, "not a class; write latency, bandwidth, capacity or short")
    elseif not tiers or tiers.mode ~= "enforce" then
        slurm.log_user("moorage: this site %s --mem-tier; the kernel places the job's memory",
            tiers and tiers.mode == "observe" and "only observes" or "has switched off")
    elseif tiers.features[class]
        and allows(tiers.partitions, job.partition or default_partition(partitions)) then
        if tiers.require then
            return require_feature(job, tiers.features[class])
        elseif not is_urgent then -- The planner frees nodes whatever a job prefers.
            return prefer_feature(job, tiers.features[class])
        end
    end
end

local function check_inputs(text, class)
    if not class then
        refuse("mem-input", text, "say how the job uses memory, with --mem-tier")
    elseif ("," .. text .. ","):find(",,") or #text > 2 * MAX_PATH_BYTES then
        refuse("mem-input", text, "write files or folders with commas between, in 2,048 bytes")
    elseif select(2, text:gsub(",", "")) >= 16 then
        refuse("mem-input", text, "name at most 16; a folder counts as one")
    end
end

-- moorage/slurm/plugins.py puts the file's text in the place of `loadfile`.
local shares = loadfile("gpu_shares.lua")(policy, refuse, allows, filled, default_partition, chooses_nodes)

-- Our reservations are made out to a user, and each is meant for one job of theirs.
local function check_reservation(names, job)
    if not names or not ("," .. names):find("," .. RESERVATION_PREFIX, 1, true) then
        return
    end
    -- An array's elements have no ids of their own while they wait.
    local id = job and (job.array_job_id ~= 0 and job.array_job_id or job.job_id)
    if not job or (names ~= string.format("%s%d", RESERVATION_PREFIX, job.job_id)
        and not (names .. "_"):find(string.format("^%sgpu_%d_%%d*_?$", RESERVATION_PREFIX, id))) then
        refuse("reservation", names, "that reservation is for one " ..
            (names:find("_gpu_") and "other job" or "urgent job"))
    end
end

local function set_record(job, record)
    local comment = job.admin_comment or ""
    if record or comment:find(RECORD) then
        -- The site's script may have copied users' text here, so no earlier record stands.
        local site = comment:gsub("moorage/", "moorage-")
        job.admin_comment = (site ~= "" and record) and (site .. " " .. record) or record or site
    end
end

local function submit(job, partitions)
    check_reservation(job.reservation)
    local flags, entries, share = flags_of(job), {}, nil
    -- First, since it may choose the partition.
    if flags["gpu-mem"] then
        share = shares.check(flags["gpu-mem"], flags["gpu-role"] or "train", job, partitions, flags.urgent)
    elseif flags["gpu-role"] then
        refuse("gpu-role", flags["gpu-role"], "say how much of a GPU the job needs, with --gpu-mem")
    else
        shares.check_unshared(job, filled(job.partition) or default_partition(partitions))
    end
    if flags.urgent then
        entries[1] = string.format("urgent=%d", check_urgent(flags.urgent, job, partitions))
        entries[2] = image_entry(flags.sif, job)
    end
    entries[#entries + 1] = share
    check_checkpoint_flags(flags, job)
    if flags["ckpt-continue"] then
        local count = check_continue(flags["ckpt-continue"], flags, job)
        entries[#entries + 1] = string.format("continue=%d", count)
    end
    if flags["sif-bind"] and not flags.sif then
        refuse("sif-bind", flags["sif-bind"], "name the image that it is for, with --sif")
    elseif flags["sif-bind"] then
        check_binds(flags["sif-bind"])
    end
    if flags.sif then
        check_image(flags.sif, job)
    end
    if flags["mem-input"] then
        check_inputs(flags["mem-input"], flags["mem-tier"])
    end
    if flags["mem-tier"] then
        entries[#entries + 1] = check_tier(flags["mem-tier"], job, partitions, flags.urgent)
        -- Slurm would try an empty preference in place of the constraint. Setting it unsets it.
        if job.prefer == "" then
            job.prefer = ""
        end
    end
    set_record(job, entries[1] and "moorage/1:" .. table.concat(entries, ","))
end

local function modify(change, job)
    check_reservation(change.reservation, job)
    local record = (job.admin_comment or ""):match(RECORD)
    shares.check_change(change, job, record)
    if not record then
        return
    end
    -- Only an administrator gets here with a comment; one that has no record keeps the job's.
    if change.admin_comment and not change.admin_comment:find(RECORD) then
        set_record(change, record)
    end
    local required = record:match("[:,]features=([^,]+)")
    if required and change.features then
        require_feature(change, required)
    end
    -- Slurm tries `prefer` in place of the constraint, and Lua can replace it but not clear it.
    local preferred = record:match("[:,]prefer=([^,]+)")
    if preferred and change.features and not change.prefer then
        change.prefer = filled(change.features) or preferred
    end
    local urgent_s = tonumber(record:match("urgent=(%d+)") or "")
    local nodes = most_nodes(change)
    if urgent_s and (nodes or change.account or change.qos or change.partition) then
        authorise(urgent_s .. "s", urgent_s, {
            -- The job's record has no name until it starts.
            user = job.user_name or change.user_name,
            account = change.account or job.account,
            qos = change.qos or job.qos,
            partition = change.partition or job.partition,
            nodes = nodes or job.min_nodes,
        })
    end
end

-- A fault of ours must not refuse jobs that have none of our flags.
local function verdict(tell, flagged, ok, fault)
    if ok then
        return slurm.SUCCESS
    elseif type(fault) == "table" then
        tell("%s", fault.message)
        return slurm.ESLURM_ACCESS_DENIED
    end
    slurm.log_error("moorage: %s", tostring(fault))
    if flagged then
        tell("%s", "moorage: the submit check failed; tell the administrators")
        return slurm.ERROR
    end
    return slurm.SUCCESS
end

local site_submit, site_modify = slurm_job_submit, slurm_job_modify

function slurm_job_submit(job, partitions, uid)
    local status = site_submit and site_submit(job, partitions, uid) or slurm.SUCCESS
    if status ~= slurm.SUCCESS then
        return status
    end
    return verdict(slurm.log_user, next(flags_of(job)), pcall(submit, job, partitions))
end

function slurm_job_modify(change, job, partitions, uid)
    local status = site_modify and site_modify(change, job, partitions, uid) or slurm.SUCCESS
    if status ~= slurm.SUCCESS then
        return status
    end
    -- Slurm 22.05 passes no text to the user from here; it puts it in its own log.
    return verdict(slurm.log_user, false, pcall(modify, change, job))
end
