-- No table changes. An earlier release must refuse this ledger, since it cannot read the events of an install, nor the
-- layers that its checkpoints name.
SELECT 1;
