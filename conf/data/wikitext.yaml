train: Salesforce/wikitext
subset: wikitext-2-raw-v1
eval: Salesforce/wikitext
eval_subset: wikitext-2-raw-v1
