# The DSE paper from raw text: a biLM on 26 GB, BERT-finetune on 1.6 GB mined from it, and Table 3.
#   python launch/pipeline.py pipeline/full paths.corpus=TEXT paths.bank=QUESTIONS --cluster site.yaml --out runs/full
paths: {corpus: null, bank: null}
stages:
  shards:
    run: parse
    settings: {inputs: [$corpus]}
    cluster: {nodes: 4, gpus_per_node: 0, cpus_per_task: 32, time: 24:00:00}
  questions: {run: questions build, arguments: [$bank]}
  bilm:
    run: pretrain
    recipe: pretrain/bilm_elmo
    settings: {data: {train: $shards}}
    prepare: {cpus_per_task: 32, time: 24:00:00}
    cluster: {nodes: 4, gpus_per_node: 8, time: 24:00:00}
  first:
    run: finetune
    recipe: finetune/completion_bert_dse
    settings: {data: {train: $questions}}
  mined:
    run: questions mine
    arguments: [$first, $shards, --megabytes, 1600]
    cluster: {cpus_per_task: 32, time: 12:00:00}
  mined_bert:
    run: pretrain
    recipe: pretrain/bert_mined
    settings: {data: {train: $mined}}
    prepare: {cpus_per_task: 32}
    cluster: {gpus_per_node: 8}
  Completion:
    run: finetune
    settings: {data: {train: $questions}}
    variants:
      Baseline: {recipe: finetune/completion_baseline}
      biLM: {recipe: finetune/completion_bilm, embedder: {model: $bilm}}
      biLM + DSE(concat): {recipe: finetune/completion_bilm_dse, embedder: {model: $bilm}}
      biLM + DSE(gate): {recipe: finetune/completion_bilm_dse_gate, embedder: {model: $bilm}}
      BERT: {recipe: finetune/completion_bert}
      BERT + DSE(gate): {recipe: finetune/completion_bert_dse_gate}
      BERT + DSE(concat): {recipe: finetune/completion_bert_dse}
      BERT-finetune + DSE(concat): {recipe: finetune/completion_mined_dse, embedder: {model: $mined_bert}}
    seeds: [0, 1, 2]
  report: {run: report}
