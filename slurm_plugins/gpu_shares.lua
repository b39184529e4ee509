-- Turns --gpu-mem into a request for shards. A part of job_submit.lua, which passes these in.
local policy, refuse, allows, filled, default_partition, chooses_nodes = ...

local GPU_ROLES = { train = true, infer = true }
local UNIT_MIB = { k = 1 / 1024, m = 1, g = 1024, t = 1024 * 1024 }
local TRES_FIELDS = { "tres_per_node", "tres_per_job", "tres_per_socket", "tres_per_task" }
-- Time for the planner to choose a new job's node.
local STEERING_S = 3
-- The spelling changed in 23.11. Lua is told no release, but this error came with that one.
local GRES = slurm.ESLURM_INVALID_EXTRA and "gres/" or "gres:"

-- Slurm would take a bare number for megabytes, and people mean gigabytes.
local function parse_size_mib(text)
    local count, unit = text:lower():match("^%s*(%d*%.?%d*) ?([kmgt])i?b?%s*$")
    return tonumber(count or "") and math.ceil(tonumber(count) * UNIT_MIB[unit])
end

local function shown_size(mib)
    return mib >= 1024 and string.format("%gG", math.floor(mib / 10.24) / 100)
        or string.format("%dM", mib)
end

-- Each request for a GPU or a part of one, and the other resources that are asked for each node.
local function gpu_requests(job)
    local found, others = {}, {}
    for _, field in ipairs(TRES_FIELDS) do
        for item in (job[field] or ""):gmatch("[^,]+") do
            local name, rest = item:gsub("^gres[:/]", ""):match("^([^:=]*)[:=]?(.*)$")
            if name == "gpu" or name == "shard" or name == "mps" then
                if not (":" .. rest):find("[:=]0+$") then
                    found[#found + 1] = { name = name, rest = rest, field = field }
                end
            elseif field == "tres_per_node" then
                others[#others + 1] = item
            end
        end
    end
    return found, others
end

local function named_model(text, requests)
    local first = requests[1]
    if first and (requests[2] or first.name ~= "shard" or first.field ~= "tres_per_node"
        or (":" .. first.rest):find("[:=]%d+$")) then
        refuse("gpu-mem", text, "this is the job's request for a GPU, so drop --gpus and --gres=gpu; "
            .. "to choose a model, write --gres=shard:" .. policy.gpus.models[1].type)
    end
    return first and filled(first.rest:lower())
end

local function models_for(text, partitions, wanted)
    local models, types = {}, {}
    for _, model in ipairs(policy.gpus.models) do
        for name in partitions:gmatch("[^,]+") do
            if allows(model.partitions, name) then
                types[#types + 1] = model.type
                models[#models + 1] = (not wanted or wanted == model.type:lower()) and model or nil
                break
            end
        end
    end
    if not models[1] then
        refuse("gpu-mem", text, string.format("partition %s shares no such GPU; its models are: %s",
            partitions, table.concat(types, ", ")))
    end
    return models
end

local function shards_on(model, mib)
    return math.ceil(mib * model.shards / model.memory_mib)
end

local function held_mib(model, shards)
    return math.floor(shards * model.memory_mib / model.shards)
end

-- The fewest shards that are enough on every GPU which has that many, and the least that they hold.
local function shards_on_any(models, mib)
    local shards, least = 1, nil
    while not least do
        local enough, needed = math.huge, shards
        for _, model in ipairs(models) do
            if shards <= model.shards then
                needed = math.max(needed, math.min(shards_on(model, mib), model.shards + 1))
                enough = math.min(enough, held_mib(model, shards))
            end
        end
        if enough == math.huge then
            return nil
        end
        least, shards = needed == shards and enough or nil, needed
    end
    return shards, least
end

-- A count with no type lets the job run on any model. One is named only where that would waste.
local function share_of(text, mib, models, leaves_choice)
    local best, largest = nil, models[1]
    local shards, least = shards_on_any(models, mib)
    local is_exact = shards ~= nil
    for _, model in ipairs(models) do
        local own = shards_on(model, mib)
        largest = model.memory_mib > largest.memory_mib and model or largest
        if own <= model.shards then
            is_exact = is_exact and own == shards
            if not best or held_mib(model, own) < best.mib then
                best = { type = model.type, shards = own, mib = held_mib(model, own) }
            end
        end
    end
    if not best then
        refuse("gpu-mem", text, string.format("no GPU here holds that; the largest share is %s, on %s",
            shown_size(largest.memory_mib), largest.type))
    end
    return (is_exact or (shards and leaves_choice)) and { shards = shards, mib = least } or best
end

local function sharing_partitions(text, asked, partitions)
    local sharing = policy.gpus.partitions
    local default = default_partition(partitions)
    if not asked then
        return allows(sharing, default) and default or table.concat(sharing, ",")
    elseif not allows(sharing, asked) then
        refuse("gpu-mem", text, string.format("GPUs are not shared in all of partition %s; write %s",
            asked:sub(1, 80):gsub("%c", "?"), table.concat(sharing, " or ")))
    end
    return asked
end

local function check_share(text, role, job, partitions, is_urgent)
    local mib = parse_size_mib(text)
    if not mib or mib < 1 then
        refuse("gpu-mem", text, "not a size; write 512M or 8G")
    elseif not GPU_ROLES[role:lower()] then
        refuse("gpu-role", role, "not a role; write train or infer")
    elseif not (policy and policy.gpus and policy.gpus.shared) then
        refuse("gpu-mem", text, "GPUs are not shared at this site; ask for a whole one, with --gpus=1")
    elseif job.shared == 0 then
        refuse("gpu-mem", text, "a job with --exclusive has whole GPUs; drop one of the two")
    elseif (job.het_job_offset or slurm.NO_VAL) < slurm.NO_VAL then
        -- sbatch gives every component of a script the first one's flags.
        refuse("gpu-mem", text, "a heterogeneous job cannot have a share")
    end
    local requests, others = gpu_requests(job)
    local wanted = named_model(text, requests)
    job.partition = sharing_partitions(text, filled(job.partition), partitions)
    local models = models_for(text, job.partition, wanted)
    local share = share_of(text, mib, models, chooses_nodes(job))
    local type = wanted and models[1].type or share.type
    if type and not wanted then
        slurm.log_user("moorage: --gpu-mem fits best on %s; for another model, add --gres=shard:MODEL",
            type)
    end
    others[#others + 1] = string.format("%sshard:%s%d", GRES, type and type .. ":" or "", share.shards)
    job.tres_per_node = table.concat(others, ",")
    if policy.gpus.steered and not is_urgent and (job.immediate or 0) == 0 then
        job.begin_time = math.max(job.begin_time or 0, os.time() + STEERING_S)
    end
    return string.format("gpu=%d,shards=%d,role=%s%s", share.mib, share.shards, role:lower(),
        type and ",model=" .. type or "")
end

-- Before 23.11.5, Slurm gives a GPU that is being shared to a job that asks for a whole one.
local function check_unshared(job, partition_names)
    local gpus = policy and policy.gpus
    if not (gpus and gpus.shared and gpus.shares_only and gpu_requests(job)[1]) then
        return
    end
    for name in (partition_names or ""):gmatch("[^,]+") do
        if allows(gpus.partitions, name) then
            refuse("partition", name, "its GPUs are only for jobs with --gpu-mem; "
                .. "ask for a share, or name another partition")
        end
    end
end

-- The record is what the node enforces, so Slurm must go on holding that much for the job.
local function check_changed_share(change, record)
    local mib = tonumber(record:match("[:,]gpu=(%d+)"))
    local text, shards = shown_size(mib), tonumber(record:match(",shards=(%d+)"))
    if change.tres_per_node or gpu_requests(change)[1] then
        refuse("gpu-mem", text, "a job's share cannot be changed; submit it again")
    elseif change.partition and policy and policy.gpus and policy.gpus.shared then
        local wanted = record:match(",model=([^,]+)")
        sharing_partitions(text, change.partition)
        for _, model in ipairs(models_for(text, change.partition, wanted and wanted:lower())) do
            if shards <= model.shards and held_mib(model, shards) < mib then
                refuse("gpu-mem", text, "its shards hold less on " .. model.type .. "; submit it again")
            end
        end
    end
end

local function check_change(change, job, record)
    if record and record:find("[:,]gpu=") then
        check_changed_share(change, record)
    elseif change.partition or gpu_requests(change)[1] then
        check_unshared(gpu_requests(change)[1] and change or job, change.partition or job.partition)
    end
end

return { check = check_share, check_unshared = check_unshared, check_change = check_change }
