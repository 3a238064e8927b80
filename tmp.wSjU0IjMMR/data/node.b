MORTNODE 1 87bc5e49 {"node_id":1,"voters":[1],"phase":{"Proposed":{"cluster_id":6869201129664060810,"shards":1}}}
