// Command dashboards generates the dashboards and alert rules in grafana/.
// It is not part of the monitord binary.
package main

//go:generate go run .

import (
	"bytes"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/grafana/grafana-foundation-sdk/go/dashboard"
)

const (
	// outputDirectory is relative to this package, where go generate runs.
	outputDirectory = "../../grafana"
	rulesPath       = "provisioning/alerting/monitord.json"
)

func main() {
	files, err := generateFiles()
	if err != nil {
		log.Fatal(err)
	}
	for path, content := range files {
		if err := os.WriteFile(filepath.Join(outputDirectory, path), content, 0o644); err != nil {
			log.Fatal(err)
		}
	}
}

// generateFiles returns the files' contents by their paths relative to outputDirectory.
func generateFiles() (map[string][]byte, error) {
	alertRules, err := buildRuleFile()
	if err != nil {
		return nil, fmt.Errorf("alert rules: %w", err)
	}
	values := map[string]any{rulesPath: alertRules}
	builders := map[string]*dashboard.DashboardBuilder{
		"fleet": buildFleetDashboard(), "job": buildJobDashboard(), "rank": buildRankDashboard(),
	}
	for name, builder := range builders {
		built, err := builder.Build()
		if err != nil {
			return nil, fmt.Errorf("dashboard %s: %w", name, err)
		}
		for i, panel := range built.Panels {
			panel.Panel.Id = new(uint32(i + 1))
		}
		values["dashboards/"+name+".json"] = built
	}
	files := make(map[string][]byte)
	for path, value := range values {
		var text bytes.Buffer
		encoder := json.NewEncoder(&text)
		encoder.SetIndent("", "  ")
		encoder.SetEscapeHTML(false)
		if err := encoder.Encode(value); err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		files[path] = text.Bytes()
	}
	return files, nil
}
