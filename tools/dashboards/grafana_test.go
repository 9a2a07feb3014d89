package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/grafana/grafana-foundation-sdk/go/dashboard"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func generateDashboardsAndRules(t *testing.T) (boards map[string][]byte, alertRules []byte) {
	t.Helper()
	files, err := generateFiles()
	require.NoError(t, err)
	alertRules = files[rulesPath]
	delete(files, rulesPath)
	require.Len(t, files, 3)
	return files, alertRules
}

func TestGenerate_CommittedFilesAreCurrent(t *testing.T) {
	files, err := generateFiles()
	require.NoError(t, err)
	for path, expected := range files {
		actual, err := os.ReadFile(filepath.Join(outputDirectory, path))
		require.NoError(t, err)
		assert.JSONEq(t, string(expected), string(actual), "%s is stale: run go generate ./tools/dashboards", path)
	}
}

func TestDashboards_ValidWithDescriptions(t *testing.T) {
	boards, _ := generateDashboardsAndRules(t)
	for path, content := range boards {
		var board dashboard.Dashboard
		require.NoError(t, json.Unmarshal(content, &board), path)
		require.NoError(t, board.Validate(), path)
		// The SDK returns its list of violations as an error, even when the list is empty.
		require.EqualError(t, new(dashboard.Dashboard).UnmarshalJSONStrict(content), "", path)
		assert.NotEmpty(t, board.Links, path)
		for _, p := range board.Panels {
			assert.NotEmpty(t, p.Panel.Description, *p.Panel.Title)
			assert.True(t, p.Panel.Type == "table" || p.Panel.FieldConfig.Defaults.Unit != nil, "%s has no unit", *p.Panel.Title)
		}
	}
}

func TestRules_UseProvisionedDataSource(t *testing.T) {
	_, alertRules := generateDashboardsAndRules(t)
	assert.Contains(t, string(alertRules), `"datasourceUid": "`+sourceUID+`"`)
	source, err := os.ReadFile(outputDirectory + "/provisioning/datasources/monitord.yaml")
	require.NoError(t, err)
	assert.Contains(t, string(source), "uid: "+sourceUID+"\n")
	assert.NotContains(t, string(source), "${", "Grafana expands this form twice")
	assert.Equal(t, len(rules), strings.Count(string(alertRules), `"condition": "C"`))
}
